package main

import (
	"errors"
	"fmt"
	"reflect"
	"time"
)

const deadline = time.Minute

// A failed check panics, which ends its workflow.
func expect[T any](expected, found T) {
	if !reflect.DeepEqual(expected, found) {
		panic(fmt.Sprintf("expected %.2000s, found %.2000s", fmt.Sprint(expected), fmt.Sprint(found)))
	}
}

func expectError(expected, found error) {
	if !errors.Is(found, expected) {
		panic(fmt.Sprintf("expected %v, found %v", expected, found))
	}
}

func succeed(err error) { expectError(nil, err) }

func must[T any](value T, err error) T {
	succeed(err)
	return value
}

// eventually looks until the answer is right. Errors are retried too: brokers learn of a change one by one.
func eventually[T any](expected T, look func() T) {
	right := func() bool {
		defer func() { _ = recover() }()
		return reflect.DeepEqual(expected, look())
	}
	for began := time.Now(); time.Since(began) < deadline; time.Sleep(50 * time.Millisecond) {
		if right() {
			return
		}
	}
	expect(expected, look())
}
