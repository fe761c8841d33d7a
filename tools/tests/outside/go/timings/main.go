// Timings prints one measured figure. It speaks only the Kafka protocol, so it drives either broker.
//
//	timings [FLAGS] BOOTSTRAP ROW
package main

import (
	"context"
	"flag"
	"fmt"
	"maps"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"
)

var (
	compactMiB = flag.Int("compact-mib", 1024, "how much the compact row writes; its keys, segments and goal scale with it")
	commitTime = flag.Duration("commit-time", 10*time.Second, "how long the commits rows run")
	timeLimit  = flag.Duration("time-limit", 15*time.Minute, "when to give up")
)

var rows = map[string]func(*bench) string{
	"first-record-classic":  func(b *bench) string { return b.firstRecord(classic) },
	"first-record-consumer": func(b *bench) string { return b.firstRecord(consumer) },
	"rebalance-classic":     func(b *bench) string { return b.rebalance(classic) },
	"rebalance-consumer":    func(b *bench) string { return b.rebalance(consumer) },
	"commits-1":             func(b *bench) string { return b.commits(1) },
	"commits-64":            func(b *bench) string { return b.commits(64) },
	"create-partitions":     (*bench).createPartitions,
	"compact":               (*bench).compact,
}

func main() {
	flag.Parse()
	row, known := rows[flag.Arg(1)]
	if !known || flag.NArg() != 2 {
		fmt.Fprintln(os.Stderr, "timings [FLAGS] BOOTSTRAP ROW, where ROW is one of", slices.Sorted(maps.Keys(rows)))
		flag.PrintDefaults()
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, *timeLimit)
	defer cancel()
	b := newBench(ctx, flag.Arg(0))
	// An error is a panic, so this runs after one too.
	defer b.cleanUp()
	fmt.Println(flag.Arg(1), row(b))
}
