package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
)

// A bench makes one row's clients, topic and groups, and removes them afterwards.
type bench struct {
	ctx       context.Context
	bootstrap string
	topic     string
	admin     *kadm.Client
	clients   []*kgo.Client
	groups    []string
}

func newBench(ctx context.Context, bootstrap string) *bench {
	b := &bench{ctx: ctx, bootstrap: bootstrap, topic: fmt.Sprint("timings-", time.Now().UnixMilli())}
	b.admin = kadm.NewClient(must(kgo.NewClient(b.options()...)))
	b.admin.SetTimeoutMillis(120_000)
	return b
}

// The short pauses keep the client's own waiting out of the figures.
func (b *bench) options() []kgo.Opt {
	return []kgo.Opt{
		kgo.SeedBrokers(strings.Split(b.bootstrap, ",")...),
		kgo.MetadataMinAge(10 * time.Millisecond),
		kgo.RetryBackoffFn(func(int) time.Duration { return 10 * time.Millisecond }),
		kgo.RequestRetries(10_000),
		kgo.UnknownTopicRetries(-1),
		kgo.DefaultProduceTopic(b.topic),
		kgo.RecordPartitioner(kgo.ManualPartitioner()),
		kgo.ProducerBatchCompression(kgo.NoCompression()),
		kgo.ProducerLinger(0),
		kgo.DisableClientMetrics(),
	}
}

func (b *bench) client(options ...kgo.Opt) *kgo.Client {
	client := must(kgo.NewClient(append(b.options(), options...)...))
	b.clients = append(b.clients, client)
	return client
}

func (b *bench) newGroup() string {
	group := fmt.Sprint(b.topic, "-", len(b.groups))
	b.groups = append(b.groups, group)
	return group
}

// create returns once every partition of the topic has acknowledged one acks=all record.
func (b *bench) create(producer *kgo.Client, partitions int32, settings map[string]*string) {
	must(b.admin.CreateTopic(b.ctx, partitions, 3, settings, b.topic))
	var records []*kgo.Record
	for partition := range partitions {
		records = append(records, &kgo.Record{Partition: partition, Key: []byte("first"), Value: []byte("record")})
	}
	succeed(producer.ProduceSync(b.ctx, records...).FirstErr())
}

func (b *bench) await(pause time.Duration, done func() bool) {
	for !done() {
		succeed(b.ctx.Err())
		time.Sleep(pause)
	}
}

func (b *bench) cleanUp() {
	var closing sync.WaitGroup
	for _, client := range b.clients {
		closing.Go(client.Close)
	}
	closing.Wait()
	// The row's own time may have run out.
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	b.ctx = ctx
	if _, err := b.admin.DeleteTopic(ctx, b.topic); !errors.Is(err, kerr.UnknownTopicOrPartition) {
		succeed(err)
	}
	for _, group := range b.groups {
		b.await(100*time.Millisecond, func() bool {
			_, err := b.admin.DeleteGroup(ctx, group)
			return err == nil || errors.Is(err, kerr.GroupIDNotFound)
		})
	}
}

func elapsed(began time.Time) string {
	return fmt.Sprintf("%.1f ms", time.Since(began).Seconds()*1000)
}

func succeed(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	succeed(err)
	return value
}
