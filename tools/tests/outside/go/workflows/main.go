// Workflows drives a cluster with franz-go.
//
//	workflows BOOTSTRAP [WORKFLOW...]
package main

import (
	"fmt"
	"maps"
	"os"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/twmb/franz-go/pkg/kadm"
)

var workflows = map[string]func(*run){
	"eager":             func(r *run) { r.handover(eager, false) },
	"cooperative":       func(r *run) { r.handover(cooperative, false) },
	"uniform":           func(r *run) { r.handover(uniform, false) },
	"range":             func(r *run) { r.handover(serverRange, false) },
	"regex":             func(r *run) { r.handover(uniform, true) },
	"static":            (*run).staticMembers,
	"records":           (*run).records,
	"append-time":       (*run).appendTime,
	"large-record":      (*run).largeRecord,
	"administration":    (*run).administration,
	"retention":         (*run).retention,
	"follower":          (*run).follower,
	"transactions":      (*run).transactions,
	"tombstones-expire": func(r *run) { r.compaction("none", false) },
}

func main() {
	for codec := range codecs {
		workflows["compaction-"+codec] = func(r *run) { r.compaction(codec, true) }
	}
	chosen := os.Args[2:]
	if len(chosen) == 0 {
		chosen = slices.Sorted(maps.Keys(workflows))
	}
	// Workflows mostly wait, so they overlap well.
	turns := make(chan struct{}, 4)
	var running sync.WaitGroup
	var failed atomic.Int32
	for _, workflow := range chosen {
		turns <- struct{}{}
		running.Go(func() {
			defer func() {
				if failure := recover(); failure != nil {
					fmt.Fprintf(os.Stderr, "franz-go %s failed: %v\n%s\n", workflow, failure, debug.Stack())
					failed.Add(1)
				}
				<-turns
			}()
			r := &run{bootstrap: os.Args[1], name: fmt.Sprintf("franz-go-%s-%d", workflow, os.Getpid())}
			r.admin = kadm.NewClient(r.client())
			defer r.admin.Close()
			workflows[workflow](r)
		})
	}
	running.Wait()
	fmt.Printf("franz-go: %d passed, %d failed\n", len(chosen)-int(failed.Load()), failed.Load())
	if failed.Load() > 0 {
		os.Exit(1)
	}
}
