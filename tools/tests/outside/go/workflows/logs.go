package main

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const hourMs = 3_600_000

var codecs = map[string]kgo.CompressionCodec{
	"none":   kgo.NoCompression(),
	"gzip":   kgo.GzipCompression(),
	"snappy": kgo.SnappyCompression(),
	"lz4":    kgo.Lz4Compression(),
	"zstd":   kgo.ZstdCompression(),
}

func nowMs() int64 { return time.Now().UnixMilli() }

func numbered(count int, timestamp int64) (entries []entry) {
	for number := range count {
		entries = append(entries, entry{key: []byte("key"), value: fmt.Append(nil, number), timestamp: timestamp})
	}
	return entries
}

func from(firstOffset int64, entries ...entry) map[int64]entry {
	byOffset := map[int64]entry{}
	for number, e := range entries {
		byOffset[firstOffset+int64(number)] = e
	}
	return byOffset
}

func (r *run) records() {
	r.create(1, nil)
	headers := []kgo.RecordHeader{
		{Key: "twice", Value: []byte("1")},
		{Key: "twice", Value: []byte{0, 255}},
		{Key: "empty", Value: []byte{}},
		{Key: "null"},
	}
	sent := []entry{
		{key: []byte("key"), value: []byte("value"), timestamp: nowMs(), headers: headers},
		{value: []byte("no key"), timestamp: nowMs() - 5000},
		{key: []byte("no value"), timestamp: nowMs() + 1},
		{key: []byte{}, value: []byte{}, timestamp: nowMs()},
		{timestamp: nowMs()},
	}
	succeed(r.write(0, "none", sent...))
	expect(from(0, sent...), r.read())
}

func (r *run) appendTime() {
	r.create(1, map[string]string{"message.timestamp.type": "LogAppendTime"})
	sent := entry{value: bytes.Repeat([]byte("value "), 100), timestamp: 1000}
	before := nowMs()
	succeed(r.write(0, "zstd", sent))
	after := nowMs()
	found := r.read()
	sent.timestamp, sent.logAppendTime = found[0].timestamp, true
	expect(from(0, sent), found)
	expect(true, before <= sent.timestamp && sent.timestamp <= after)
}

func (r *run) largeRecord() {
	r.create(1, nil)
	sent := entry{value: make([]byte, 5_000_000), timestamp: nowMs()}
	must(rand.Read(sent.value))
	expectError(kerr.MessageTooLarge, r.write(0, "none", sent))
	succeed(r.alter(kadm.SetConfig, "max.message.bytes", "6000000"))
	eventually(nil, func() error { return r.write(0, "none", sent) })
	expect(from(0, sent), r.read())
}

func (r *run) administration() {
	r.create(2, map[string]string{"retention.ms": "86400000"})
	succeed(r.alter(kadm.SetConfig, "max.message.bytes", "2000000"))
	eventually(map[string]string{"retention.ms": "86400000", "max.message.bytes": "2000000"}, r.ownSettings)
	succeed(r.alter(kadm.DeleteConfig, "retention.ms", ""))
	eventually(map[string]string{"max.message.bytes": "2000000"}, r.ownSettings)
	expectError(kerr.InvalidConfig, r.alter(kadm.SetConfig, "retention.ms", "soon"))
	// The older request replaces every setting.
	replacement := []kadm.AlterConfig{{Name: "segment.ms", Value: new("86400000")}}
	succeed(must(r.admin.AlterTopicConfigsState(ctx, replacement, r.name))[0].Err)
	eventually(map[string]string{"segment.ms": "86400000"}, r.ownSettings)

	succeed(must(r.admin.UpdatePartitions(ctx, 5, r.name)).Error())
	eventually(5, func() int { return len(r.describe().Partitions) })
	expectError(kerr.InvalidPartitions, must(r.admin.UpdatePartitions(ctx, 3, r.name)).Error())

	sent := numbered(10, nowMs())
	succeed(r.write(0, "none", sent...))
	var before kadm.Offsets
	before.AddOffset(r.name, 0, 7, -1)
	deleted := must(r.admin.DeleteRecords(ctx, before))[r.name][0]
	expect(7, must(deleted.LowWatermark, deleted.Err))
	expect([2]int64{7, 10}, r.bounds())
	expect(from(7, sent[7:]...), r.read())
	must(r.admin.DeleteTopic(ctx, r.name))
	eventually[error](kerr.UnknownTopicOrPartition, func() error { return r.describe().Err })
}

func (r *run) alter(operation kadm.IncrementalOp, key, value string) error {
	change := []kadm.AlterConfig{{Op: operation, Name: key, Value: &value}}
	return must(r.admin.AlterTopicConfigs(ctx, change, r.name))[0].Err
}

func (r *run) ownSettings() map[string]string {
	own := map[string]string{}
	for _, config := range must(r.admin.DescribeTopicConfigs(ctx, r.name))[0].Configs {
		if config.Source == kmsg.ConfigSourceDynamicTopicConfig {
			own[config.Key] = config.MaybeValue()
		}
	}
	return own
}

func (r *run) retention() {
	r.create(1, map[string]string{"retention.ms": fmt.Sprint(hourMs)})
	succeed(r.write(0, "none", numbered(10, nowMs()-2*hourMs)...))
	eventually([2]int64{10, 10}, r.bounds)
	fresh := numbered(5, nowMs())
	succeed(r.write(0, "none", fresh...))
	expect(from(10, fresh...), r.read())
}

func (r *run) compaction(codec string, keepTombstones bool) {
	tombstoneLifeMs, end := 0, 30
	if keepTombstones {
		tombstoneLifeMs, end = hourMs, 35
	}
	r.create(1, map[string]string{
		"cleanup.policy":            "compact",
		"segment.ms":                "100",
		"min.cleanable.dirty.ratio": "0",
		"delete.retention.ms":       fmt.Sprint(tombstoneLifeMs),
	})
	var sent []entry
	for number := range 30 {
		value := bytes.Repeat(fmt.Append(nil, "value ", number), 20)
		sent = append(sent, entry{key: fmt.Append(nil, number%10), value: value, timestamp: nowMs()})
	}
	for key := range 5 {
		sent = append(sent, entry{key: fmt.Append(nil, key), timestamp: nowMs()})
	}
	succeed(r.write(0, codec, sent...))
	eventually(from(25, sent[25:end]...), func() map[int64]entry {
		// The newest segment is never compacted, and only a write closes it.
		succeed(r.write(0, "none", entry{key: []byte("filler"), value: []byte{}, timestamp: nowMs()}))
		found := r.read()
		maps.DeleteFunc(found, func(_ int64, e entry) bool { return string(e.key) == "filler" })
		return found
	})
}

// sources counts the records that each broker has delivered.
type sources struct {
	sync.Mutex
	records map[int32]int
}

func (s *sources) OnFetchBatchRead(broker kgo.BrokerMetadata, _ string, _ int32, batch kgo.FetchBatchMetrics) {
	s.Lock()
	defer s.Unlock()
	s.records[broker.NodeID] += batch.NumRecords
}

// follower needs broker N to be in rack-N. Two of the three racks hold only a follower.
func (r *run) follower() {
	r.create(1, nil)
	sent := numbered(100, nowMs())
	succeed(r.write(0, "none", sent...))
	servers := func(rack string) map[int32]int {
		hook := &sources{records: map[int32]int{}}
		expect(from(0, sent...), r.read(kgo.Rack(rack), kgo.WithHooks(hook)))
		hook.Lock()
		defer hook.Unlock()
		return maps.Clone(hook.records)
	}
	for node := int32(1); node <= 3; node++ {
		// The leader sends nobody to a follower that it has not yet heard from.
		eventually(map[int32]int{node: len(sent)}, func() map[int32]int { return servers(fmt.Sprint("rack-", node)) })
	}
	for _, rack := range []string{"", "elsewhere"} {
		expect(map[int32]int{r.describe().Partitions[0].Leader: len(sent)}, servers(rack))
	}
}
