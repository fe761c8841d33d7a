// Link forwards TCP ports on loopback, and holds every byte back for a while in each direction.
//
//	link DELAY FROM:TO...
package main

import (
	"log"
	"net"
	"os"
	"strings"
	"sync"
	"time"
)

const (
	chunkBytes = 256 << 10
	// What a direction may have on its way, like TCP's window.
	maxChunks = 64
)

type chunk struct {
	buffer *[chunkBytes]byte
	length int
	due    time.Time
}

var buffers = sync.Pool{New: func() any { return new([chunkBytes]byte) }}

func main() {
	if len(os.Args) < 3 {
		log.Fatal("link DELAY FROM:TO...")
	}
	delay, err := time.ParseDuration(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	for _, ports := range os.Args[2:] {
		from, to, _ := strings.Cut(ports, ":")
		listener, err := net.Listen("tcp", "127.0.0.1:"+from)
		if err != nil {
			log.Fatal(err)
		}
		go serve(listener, "127.0.0.1:"+to, delay)
	}
	select {}
}

func serve(listener net.Listener, target string, delay time.Duration) {
	for {
		near, err := listener.Accept()
		if err != nil {
			log.Fatal(err)
		}
		far, err := net.Dial("tcp", target)
		if err != nil {
			near.Close()
			continue
		}
		go forward(near, far, delay)
		go forward(far, near, delay)
	}
}

func forward(from, to net.Conn, delay time.Duration) {
	chunks := make(chan chunk, maxChunks)
	go func() {
		defer to.Close()
		for next := range chunks {
			time.Sleep(time.Until(next.due))
			if _, err := to.Write(next.buffer[:next.length]); err != nil {
				from.Close()
			}
			buffers.Put(next.buffer)
		}
	}()
	defer close(chunks)
	for {
		buffer := buffers.Get().(*[chunkBytes]byte)
		length, err := from.Read(buffer[:])
		if err != nil {
			return
		}
		chunks <- chunk{buffer, length, time.Now().Add(delay)}
	}
}
