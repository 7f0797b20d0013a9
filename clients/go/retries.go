package pagewarden

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"google.golang.org/grpc/stats"
)

// The pause between two rounds, if no server has suggested one.
const firstBackoff, longestBackoff = 100 * time.Millisecond, 2 * time.Second

// untilDeadline repeats a round for as long as it is refused with something that may pass.
func untilDeadline[T any](ctx context.Context, r *replicas, plan attempts[T]) (T, error) {
	seen := &refusals{}
	ctx = context.WithValue(ctx, refusalsKey{}, seen)
	for backoff := firstBackoff; ; backoff = min(2*backoff, longestBackoff) {
		result, err := round(ctx, r, plan)
		if temporary(err) {
			seen.note(err)
			err = r.sleep(ctx, seen.endRound(backoff))
			if err == nil {
				continue
			}
		}
		if _, byCaller := errors.AsType[contextError](err); byCaller {
			err = seen.explain(err)
		}
		return result, err
	}
}

// sleep waits a little longer than it is told to, so that callers refused together return apart.
func (r *replicas) sleep(ctx context.Context, delay time.Duration) error {
	select {
	case <-time.After(delay + rand.N(delay/5+1)):
		return nil
	case <-ctx.Done():
		return endOf(ctx)
	case <-r.lifetime.Done():
		return errClosed
	}
}

// refusals is what the attempts of one call have been told.
type refusals struct {
	mutex    sync.Mutex
	last     error
	answered bool          // whether a server has given a reason in this round
	shortest time.Duration // of this round's retry delays; zero if it has had none
}

type refusalsKey struct{}

func (s *refusals) note(err error) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	refusal, fromServer := errors.AsType[*ServerError](err)
	if !fromServer {
		if !s.answered { // a server's reason says more than a refused connection
			s.last = err
		}
		return
	}
	s.last, s.answered = err, true
	if refusal.RetryAfter > 0 && (s.shortest == 0 || refusal.RetryAfter < s.shortest) {
		s.shortest = refusal.RetryAfter
	}
}

// endRound returns the pause before the next round.
func (s *refusals) endRound(backoff time.Duration) time.Duration {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	pause := cmp.Or(s.shortest, backoff)
	s.answered, s.shortest = false, 0
	return pause
}

// explain adds the last refusal to the error of a context that has ended.
func (s *refusals) explain(err error) error {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.last == nil {
		return err
	}
	return fmt.Errorf("%w; the last refusal was: %w", err, s.last)
}

// refusalWatcher is a [stats.Handler], since nothing else sees the attempts that gRPC retries.
type refusalWatcher struct{}

func (refusalWatcher) HandleRPC(ctx context.Context, event stats.RPCStats) {
	end, isEnd := event.(*stats.End)
	if !isEnd {
		return
	}
	if seen, ok := ctx.Value(refusalsKey{}).(*refusals); ok {
		if err := typed(ctx, end.Error); temporary(err) {
			seen.note(err)
		}
	}
}

func (refusalWatcher) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context   { return ctx }
func (refusalWatcher) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (refusalWatcher) HandleConn(context.Context, stats.ConnStats)                       {}
