package main

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
)

const (
	partitions   = 4
	roundRecords = 25
)

// An assignor is a group protocol with one of its ways to share partitions.
type assignor struct {
	name     string
	protocol string
	balancer func() kgo.GroupBalancer
	// How many of its partitions a lone member gives up when a second joins.
	givesUp int
}

var (
	eager       = assignor{"range", "classic", kgo.RangeBalancer, 4}
	cooperative = assignor{"cooperative-sticky", "classic", kgo.CooperativeStickyBalancer, 2}
	uniform     = assignor{"uniform", "consumer", kgo.CooperativeStickyBalancer, 2}
	serverRange = assignor{"range", "consumer", kgo.RangeBalancer, 2}
)

// A member commits only when told to.
type member struct {
	*kgo.Client
	lock    sync.Mutex
	owned   map[int32]bool
	revoked int
}

func (r *run) join(a assignor, options ...kgo.Opt) *member {
	m := &member{owned: map[int32]bool{}}
	change := func(gained bool) func(context.Context, *kgo.Client, map[string][]int32) {
		return func(_ context.Context, _ *kgo.Client, changed map[string][]int32) {
			m.lock.Lock()
			defer m.lock.Unlock()
			for _, partition := range changed[r.name] {
				if gained {
					m.owned[partition] = true
				} else {
					delete(m.owned, partition)
					m.revoked++
				}
			}
		}
	}
	common := []kgo.Opt{
		kgo.ConsumerGroup(r.name), kgo.ConsumeTopics(r.name), kgo.Balancers(a.balancer()),
		kgo.DisableAutoCommit(), kgo.HeartbeatInterval(200 * time.Millisecond),
		kgo.OnPartitionsAssigned(change(true)), kgo.OnPartitionsRevoked(change(false)), kgo.OnPartitionsLost(change(false)),
	}
	if a.protocol == "consumer" {
		common = append(common, kgo.ServerSideBalancer())
	}
	m.Client = r.client(append(common, options...)...)
	return m
}

// state gives the partitions that a member owns, and how many have been taken from it.
func (m *member) state() (owned []int32, revoked int) {
	m.lock.Lock()
	defer m.lock.Unlock()
	return slices.Sorted(maps.Keys(m.owned)), m.revoked
}

// settle waits until the members have equal shares of all the partitions.
func settle(members ...*member) {
	eventually([]int32{0, 1, 2, 3}, func() (all []int32) {
		for _, m := range members {
			owned, _ := m.state()
			expect(partitions/len(members), len(owned))
			all = append(all, owned...)
		}
		slices.Sort(all)
		return all
	})
}

// A reading is the offsets written to each partition, and those that members have read.
type reading struct {
	*run
	written, seen [partitions][]int64
}

// advance writes to every partition. The members must then have read each record once, in order, and commit.
func (r *reading) advance(members ...*member) {
	ends := map[int32]int64{}
	for partition := range int32(partitions) {
		succeed(r.write(partition, "none", numbered(roundRecords, nowMs())...))
		for range roundRecords {
			r.written[partition] = append(r.written[partition], int64(len(r.written[partition])))
		}
		ends[partition] = int64(len(r.written[partition]))
	}
	eventually(r.written, func() [partitions][]int64 {
		for _, m := range members {
			brief, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
			for _, record := range m.PollFetches(brief).Records() {
				r.seen[record.Partition] = append(r.seen[record.Partition], record.Offset)
			}
			cancel()
		}
		return r.seen
	})
	eventually(ends, func() map[int32]int64 {
		for _, m := range members {
			succeed(m.CommitUncommittedOffsets(ctx))
		}
		return r.committed()
	})
}

func (r *run) committed() map[int32]int64 {
	offsets := map[int32]int64{}
	for partition, commit := range must(r.admin.FetchOffsets(ctx, r.name))[r.name] {
		offsets[partition] = must(commit.At, commit.Err)
	}
	return offsets
}

// describeGroup gives the state, the assignor, and the numbers of members and of assigned partitions.
func (r *run) describeGroup(a assignor) string {
	if a.protocol == "consumer" {
		group := must(r.admin.DescribeConsumerGroups(ctx, r.name))[r.name]
		return fmt.Sprint([]any{group.State, group.AssignorName, len(group.Members), len(group.AssignedPartitions()[r.name])})
	}
	group := must(r.admin.DescribeGroups(ctx, r.name))[r.name]
	return fmt.Sprint([]any{group.State, group.Protocol, len(group.Members), len(group.AssignedPartitions()[r.name])})
}

// In handover a second member takes half and leaves, and a third resumes where the first stopped.
func (r *run) handover(a assignor, byPattern bool) {
	r.create(partitions, nil)
	var subscription []kgo.Opt
	if byPattern {
		subscription = []kgo.Opt{kgo.ConsumeRegex(), kgo.ConsumeTopics(r.name + "(-never)?")}
	}
	reading := &reading{run: r}
	first := r.join(a, subscription...)
	settle(first)
	reading.advance(first)

	second := r.join(a, subscription...)
	settle(first, second)
	_, revoked := first.state()
	expect(a.givesUp, revoked)
	reading.advance(first, second)
	eventually("[Stable "+a.name+" 2 4]", func() string { return r.describeGroup(a) })
	listed := func() string { return must(r.admin.ListGroupsByType(ctx, []string{a.protocol}))[r.name].State }
	expect("Stable", listed())
	place := kadm.TopicsSet{r.name: {0: {}}}
	expectError(kerr.NonEmptyGroup, must(r.admin.DeleteGroups(ctx, r.name)).Error())
	expectError(kerr.GroupSubscribedToTopic, must(r.admin.DeleteOffsets(ctx, r.name, place)).Error())

	second.Close()
	settle(first)
	reading.advance(first)
	first.Close()
	third := r.join(a, subscription...)
	reading.advance(third)
	third.Close()

	eventually("Empty", listed)
	succeed(must(r.admin.DeleteOffsets(ctx, r.name, place)).Error())
	expect(map[int32]int64{1: 4 * roundRecords, 2: 4 * roundRecords, 3: 4 * roundRecords}, r.committed())
	succeed(must(r.admin.DeleteGroups(ctx, r.name)).Error())
	expect("", listed())
}

// In staticMembers each member restarts in turn, and the generation stays the same.
func (r *run) staticMembers() {
	r.create(partitions, nil)
	reading := &reading{run: r}
	start := func(number int) *member { return r.join(eager, kgo.InstanceID(fmt.Sprint("instance-", number))) }
	members := []*member{start(0), start(1)}
	settle(members...)
	reading.advance(members...)
	_, generation := members[0].GroupMetadata()
	for number := range members {
		share, _ := members[number].state()
		members[number].Close()
		members[number] = start(number)
		reading.advance(members...)
		regained, _ := members[number].state()
		expect(share, regained)
		for _, m := range members {
			_, current := m.GroupMetadata()
			expect(generation, current)
		}
	}
	for _, m := range members {
		m.Close()
	}
}
