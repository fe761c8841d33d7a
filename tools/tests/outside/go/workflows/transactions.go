package main

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
)

func (r *run) transactions() {
	r.create(1, nil)
	limited, cancel := context.WithTimeout(ctx, deadline)
	defer cancel()
	producing := []kgo.Opt{kgo.TransactionalID(r.name), kgo.DefaultProduceTopic(r.name)}
	committedOnly := kgo.FetchIsolationLevel(kgo.ReadCommitted())
	begin := func(producer *kgo.Client, value string) {
		succeed(producer.BeginTransaction())
		succeed(producer.ProduceSync(limited, kgo.StringRecord(value)).FirstErr())
	}
	epoch := func() int16 {
		described := must(r.admin.DescribeTransactions(ctx, r.name))[r.name]
		return must(described.ProducerEpoch, described.Err)
	}

	first := r.client(producing...)
	defer first.Close()
	begin(first, "committed")
	before := epoch()
	succeed(first.EndTransaction(limited, kgo.TryCommit))
	begin(first, "aborted")
	succeed(first.EndTransaction(limited, kgo.TryAbort))
	begin(first, "fenced")
	// Only the second version of the protocol raises the epoch with each transaction.
	expect(before+2, epoch())

	consuming := []kgo.Opt{kgo.ConsumerGroup(r.name), kgo.ConsumeTopics(r.name), committedOnly}
	second := must(kgo.NewGroupTransactSession(r.options(slices.Concat(producing, consuming)...)...))
	defer second.Close()
	_, _, err := second.Client().ProducerID(limited)
	succeed(err)
	err = first.EndTransaction(limited, kgo.TryCommit)
	expect(true, errors.Is(err, kerr.ProducerFenced) || errors.Is(err, kerr.InvalidProducerEpoch))

	// After the abort, the session reads the same record again.
	for _, end := range []kgo.TransactionEndTry{kgo.TryAbort, kgo.TryCommit} {
		fetches := second.PollRecords(limited, 1)
		succeed(fetches.Err())
		expect("committed", string(fetches.Records()[0].Value))
		expect(0, len(must(r.admin.FetchOffsets(ctx, r.name))))
		succeed(second.Begin())
		succeed(second.ProduceSync(limited, kgo.StringRecord("copy")).FirstErr())
		expect(bool(end), must(second.End(limited, end)))
	}
	eventually(1, func() int64 { return must(r.admin.FetchOffsets(ctx, r.name))[r.name][0].At })

	// The log ends with a marker, which read must see to know that it is done.
	values := func(options ...kgo.Opt) (found []string) {
		entries := r.read(append(options, kgo.KeepControlRecords())...)
		for _, offset := range slices.Sorted(maps.Keys(entries)) {
			if entries[offset].key == nil {
				found = append(found, string(entries[offset].value))
			}
		}
		return found
	}
	expect([]string{"committed", "copy"}, values(committedOnly))
	expect([]string{"committed", "aborted", "fenced", "copy", "copy"}, values())
}
