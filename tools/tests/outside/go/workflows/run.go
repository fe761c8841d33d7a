package main

import (
	"context"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
)

var ctx = context.Background()

// A run is one workflow's view of the cluster. Its topic and its group are both called name.
type run struct {
	bootstrap string
	name      string
	admin     *kadm.Client
}

// An entry is a record that can be compared, in which nil and empty differ.
type entry struct {
	key, value    []byte
	timestamp     int64
	headers       []kgo.RecordHeader
	logAppendTime bool
}

func (r *run) client(options ...kgo.Opt) *kgo.Client {
	return must(kgo.NewClient(r.options(options...)...))
}

func (r *run) options(more ...kgo.Opt) []kgo.Opt {
	common := []kgo.Opt{
		kgo.SeedBrokers(strings.Split(r.bootstrap, ",")...),
		kgo.MetadataMinAge(20 * time.Millisecond),
		kgo.FetchMaxWait(50 * time.Millisecond),
		kgo.RecordPartitioner(kgo.ManualPartitioner()),
		kgo.ProducerBatchMaxBytes(6_000_000),
	}
	return append(common, more...)
}

func (r *run) create(partitions int32, settings map[string]string) {
	configs := map[string]*string{}
	for key, value := range settings {
		configs[key] = &value
	}
	must(r.admin.CreateTopic(ctx, partitions, 3, configs, r.name))
	eventually([2]int64{0, 0}, r.bounds)
}

func (r *run) describe() kadm.TopicDetail {
	return must(r.admin.ListTopics(ctx, r.name))[r.name]
}

// bounds gives the start and end offsets of partition 0.
func (r *run) bounds() [2]int64 {
	offset := func(listed kadm.ListedOffsets, err error) int64 {
		found, known := must(listed, err).Lookup(r.name, 0)
		expect(true, known)
		return must(found.Offset, found.Err)
	}
	return [2]int64{offset(r.admin.ListStartOffsets(ctx, r.name)), offset(r.admin.ListEndOffsets(ctx, r.name))}
}

func (r *run) write(partition int32, codec string, entries ...entry) error {
	producer := r.client(kgo.DefaultProduceTopic(r.name), kgo.ProducerBatchCompression(codecs[codec]))
	defer producer.Close()
	var records []*kgo.Record
	for _, e := range entries {
		at := time.UnixMilli(e.timestamp)
		records = append(records, &kgo.Record{Partition: partition, Key: e.key, Value: e.value, Timestamp: at, Headers: e.headers})
	}
	limited, cancel := context.WithTimeout(ctx, deadline)
	defer cancel()
	return producer.ProduceSync(limited, records...).FirstErr()
}

// read gives all of partition 0, by offset.
func (r *run) read(options ...kgo.Opt) map[int64]entry {
	last := r.bounds()[1] - 1
	start := map[string]map[int32]kgo.Offset{r.name: {0: kgo.NewOffset().AtStart()}}
	consumer := r.client(append(options, kgo.ConsumePartitions(start))...)
	defer consumer.Close()
	limited, cancel := context.WithTimeout(ctx, deadline)
	defer cancel()
	found := map[int64]entry{}
	for reached := int64(-1); reached < last; {
		fetches := consumer.PollFetches(limited)
		succeed(fetches.Err())
		for _, record := range fetches.Records() {
			e := entry{record.Key, record.Value, record.Timestamp.UnixMilli(), nil, record.Attrs.TimestampType() == 1}
			e.headers = append(e.headers, record.Headers...)
			found[record.Offset], reached = e, record.Offset
		}
	}
	return found
}
