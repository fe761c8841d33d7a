package main

import (
	"crypto/rand"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
)

// createPartitions is the time from asking for 1,000 partitions until each has acknowledged a record.
func (b *bench) createPartitions() string {
	producer := b.client()
	// Kafka is slow to give out its first producer id.
	_, _, err := producer.ProducerID(b.ctx)
	succeed(err)
	began := time.Now()
	b.create(producer, 1000, nil)
	return elapsed(began)
}

// compact is the time from switching a full partition to compaction until all its replicas have shrunk.
func (b *bench) compact() string {
	scaled := func(perGiB int64) int64 { return perGiB * int64(*compactMiB) / 1024 }
	records, keys, goalBytes := scaled(1<<20), scaled(100_000), scaled(300_000_000)
	segmentBytes := max(scaled(64<<20), 1<<20)

	producer := b.client()
	b.create(producer, 1, map[string]*string{"cleanup.policy": new("delete"), "segment.bytes": new(fmt.Sprint(segmentBytes))})
	const keyBytes = 8
	value := make([]byte, 1024-keyBytes)
	must(rand.Read(value))
	written := kgo.AbortingFirstErrPromise(producer)
	for number := range records {
		producer.Produce(b.ctx, &kgo.Record{Key: fmt.Appendf(nil, "%0*d", keyBytes, number%keys), Value: value}, written.Promise())
	}
	succeed(written.Err())
	b.awaitReplicas(func(bytes int64) bool { return bytes >= records*1024 })

	began := time.Now()
	policy := []kadm.AlterConfig{{Name: "cleanup.policy", Value: new("compact")}}
	succeed(must(b.admin.AlterTopicConfigs(b.ctx, policy, b.topic))[0].Err)
	b.awaitReplicas(func(bytes int64) bool { return bytes < goalBytes })
	return elapsed(began)
}

// awaitReplicas waits until the size of each of the three replicas passes a test.
func (b *bench) awaitReplicas(passes func(bytes int64) bool) {
	b.await(50*time.Millisecond, func() bool {
		passing := 0
		for _, directories := range must(b.admin.DescribeAllLogDirs(b.ctx, kadm.TopicsSet{b.topic: {0: {}}})) {
			directories.EachPartition(func(replica kadm.DescribedLogDirPartition) {
				if passes(replica.Size) {
					passing++
				}
			})
		}
		return passing == 3
	})
}
