package pagewarden

import (
	"context"
	"fmt"
	"iter"
	"sync"
)

// For each call that may run, so many may be unread. Thus one slow call does not idle the rest.
const unreadPerCall = 4

// An Exchange is one request of [Many], with its response unless it failed.
type Exchange[Request, Response any] struct {
	Request  Request
	Response Response
}

// Many sends each request with send, such as [Client.Complete] or [Client.Score], with at most
// concurrency calls at once. It yields them in the order of the input, each with its own error, and
// goes on after an error.
//
// Requests are taken as they are needed, on the caller's goroutine, and at most 4*concurrency+1 are
// held. Leaving the loop cancels the calls that run, and waits for them. When ctx ends, every request
// that was taken is still yielded, and if any is unsent, the last one yielded has the context's error.
func Many[Request, Response any](
	ctx context.Context,
	requests iter.Seq[Request],
	concurrency int,
	send func(context.Context, Request) (Response, error),
) iter.Seq2[Exchange[Request, Response], error] {
	type outcome struct {
		exchange Exchange[Request, Response]
		err      error
	}
	return func(yield func(Exchange[Request, Response], error) bool) {
		if concurrency < 1 {
			yield(Exchange[Request, Response]{}, fmt.Errorf("pagewarden: concurrency must be at least 1, and is %d", concurrency))
			return
		}
		var calls sync.WaitGroup
		defer calls.Wait()
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()

		running := make(chan struct{}, concurrency)
		var unread []chan outcome // oldest first
		deliver := func(oldest outcome) bool {
			unread = unread[1:]
			return yield(oldest.exchange, oldest.err)
		}

		for request := range requests {
			for hasRoom := false; !hasRoom; {
				var oldest chan outcome
				if len(unread) > 0 {
					oldest = unread[0]
				}
				room := running
				if len(unread)/unreadPerCall >= concurrency {
					room = nil
				}
				select {
				case room <- struct{}{}:
					hasRoom = true
				case ready := <-oldest:
					if !deliver(ready) {
						return
					}
				}
			}

			done := make(chan outcome, 1)
			unread = append(unread, done)
			if ctx.Err() != nil {
				done <- outcome{Exchange[Request, Response]{Request: request}, endOf(ctx)}
				break
			}
			calls.Go(func() {
				response, err := send(ctx, request)
				done <- outcome{Exchange[Request, Response]{request, response}, err}
				<-running
			})

			// The input may be slow to give the next request, so what is ready goes first.
			for len(unread) > 0 && len(unread[0]) > 0 {
				if !deliver(<-unread[0]) {
					return
				}
			}
		}
		for len(unread) > 0 && deliver(<-unread[0]) {
		}
	}
}
