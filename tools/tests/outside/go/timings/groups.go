package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
)

type protocol int

const (
	classic protocol = iota
	consumer
)

// Classic members hear of a rebalance at their next heartbeat, and the default 3 s would hide the broker's share.
// With the newer protocol the broker sets the interval.
const classicHeartbeat = 100 * time.Millisecond

func (b *bench) join(p protocol, group string, options ...kgo.Opt) *kgo.Client {
	options = append(options, kgo.ConsumerGroup(group), kgo.ConsumeTopics(b.topic), kgo.DisableAutoCommit())
	if p == consumer {
		return b.client(append(options, kgo.ServerSideBalancer())...)
	}
	return b.client(append(options, kgo.HeartbeatInterval(classicHeartbeat))...)
}

// stable asks in the protocol's own request, so a client that fell back to the other protocol is never counted.
func (b *bench) stable(p protocol, group string, members int) bool {
	if p == consumer {
		described := must(b.admin.DescribeConsumerGroups(b.ctx, group))[group]
		return described.State == "Stable" && len(described.Members) == members
	}
	described := must(b.admin.DescribeGroups(b.ctx, group))[group]
	return described.State == "Stable" && len(described.Members) == members
}

func (b *bench) commit(admin *kadm.Client, group string, offset int64) error {
	var offsets kadm.Offsets
	offsets.AddOffset(b.topic, 0, offset, -1)
	return admin.CommitAllOffsets(b.ctx, group, offsets)
}

// warm has a group commit once, so that loading its coordinator is not timed.
func (b *bench) warm(admin *kadm.Client, group string) {
	b.await(10*time.Millisecond, func() bool { return b.commit(admin, group, 0) == nil })
}

// firstRecord is the time from starting a new group's only member until it holds a record.
func (b *bench) firstRecord(p protocol) string {
	b.create(b.client(), 1, nil)
	b.warm(b.admin, b.newGroup())
	group := b.newGroup()
	began := time.Now()
	member := b.join(p, group)
	b.await(0, func() bool { return member.PollFetches(b.ctx).NumRecords() > 0 })
	figure := elapsed(began)
	b.await(10*time.Millisecond, func() bool { return b.stable(p, group, 1) })
	return figure
}

// ownership is what the members themselves believe that they own.
type ownership struct {
	sync.Mutex
	// How many members own each partition, and how many partitions each member owns.
	owners, shares []int
}

func (o *ownership) track(member, step int) func(context.Context, *kgo.Client, map[string][]int32) {
	return func(_ context.Context, _ *kgo.Client, topics map[string][]int32) {
		o.Lock()
		defer o.Unlock()
		for _, partitions := range topics {
			for _, partition := range partitions {
				o.owners[partition] += step
				o.shares[member] += step
			}
		}
	}
}

func (o *ownership) balanced(members int) bool {
	o.Lock()
	defer o.Unlock()
	shares := o.shares[:members]
	return slices.Min(o.owners) == 1 && slices.Max(o.owners) == 1 && slices.Max(shares)-slices.Min(shares) <= 1 &&
		slices.Min(shares) > 0
}

// rebalance is the time from starting one more member beside 100 until all are stable and every partition is owned.
func (b *bench) rebalance(p protocol) string {
	const members, partitions = 100, 200
	b.create(b.client(), partitions, nil)
	group := b.newGroup()
	owned := &ownership{owners: make([]int, partitions), shares: make([]int, members+1)}
	start := func(member int) {
		b.join(p, group, kgo.OnPartitionsAssigned(owned.track(member, 1)),
			kgo.OnPartitionsRevoked(owned.track(member, -1)), kgo.OnPartitionsLost(owned.track(member, -1)))
	}
	settle := func(count int) {
		b.await(2*time.Millisecond, func() bool { return owned.balanced(count) && b.stable(p, group, count) })
	}
	for member := range members {
		start(member)
	}
	settle(members)
	began := time.Now()
	start(members)
	settle(members + 1)
	return elapsed(began)
}

// commits is the rate of synchronous committers, each with its own group and connection.
func (b *bench) commits(committers int) string {
	b.create(b.client(), 1, nil)
	admins := map[string]*kadm.Client{}
	for range committers {
		group := b.newGroup()
		admins[group] = kadm.NewClient(b.client())
		b.warm(admins[group], group)
	}
	var total atomic.Int64
	var running sync.WaitGroup
	failures := make([]error, committers)
	began := time.Now()
	for number, group := range b.groups {
		running.Go(func() {
			for offset := int64(1); failures[number] == nil && time.Since(began) < *commitTime; offset++ {
				failures[number] = b.commit(admins[group], group, offset)
				total.Add(1)
			}
		})
	}
	running.Wait()
	succeed(errors.Join(failures...))
	return fmt.Sprintf("%.0f commits/s", float64(total.Load())/time.Since(began).Seconds())
}
