package pagewarden

import (
	"context"
	"errors"
	"math"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// Under synctest the clock is simulated, and a goroutine that outlives its test fails it.

// endless is an input that counts what is taken from it.
type endless struct{ taken int }

func (e *endless) all(yield func(int) bool) {
	for e.taken++; yield(e.taken - 1); e.taken++ {
	}
}

func TestManyKeepsOrderAndErrors(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		odd := errors.New("odd")
		var running atomic.Int32
		var wasFull atomic.Bool
		send := func(_ context.Context, n int) (int, error) {
			defer running.Add(-1)
			if now := running.Add(1); now > 3 {
				t.Errorf("%d calls at once", now)
			} else if now == 3 {
				wasFull.Store(true)
			}
			time.Sleep(time.Duration(n) * time.Second)
			if n%2 == 1 {
				return 0, odd
			}
			return -n, nil
		}
		input := []int{8, 7, 6, 5, 4, 3, 2, 1, 0}
		var got []int
		for exchange, err := range Many(t.Context(), slices.Values(input), 3, send) {
			n := exchange.Request
			if (err == odd) != (n%2 == 1) || err == nil && exchange.Response != -n {
				t.Errorf("got %v, %v", exchange, err)
			}
			got = append(got, n)
		}
		if !slices.Equal(got, input) || !wasFull.Load() {
			t.Errorf("got %v; three ran at once: %v", got, wasFull.Load())
		}
	})
}

func TestManyRunsAheadOfASlowCallButNotFar(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var input endless
		send := func(_ context.Context, n int) (int, error) {
			if n == 0 {
				time.Sleep(time.Hour)
			}
			return n, nil
		}
		for range Many(t.Context(), input.all, 3, send) {
			break
		}
		if input.taken != 4*3+1 {
			t.Errorf("%d requests were taken", input.taken)
		}
	})
}

func TestManyStopsWithItsLoop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var running atomic.Int32
		send := func(ctx context.Context, n int) (int, error) {
			running.Add(1)
			defer running.Add(-1)
			if n > 0 {
				<-ctx.Done()
			}
			time.Sleep(time.Second)
			return n, nil
		}
		for range Many(t.Context(), new(endless).all, 5, send) {
			break
		}
		if left := running.Load(); left != 0 {
			t.Errorf("%d calls outlived the loop", left)
		}
	})
}

func TestManyStopsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		// Every call succeeds, so only Many can tell that the input was cut short.
		send := func(_ context.Context, n int) (int, error) {
			time.Sleep(7 * time.Second)
			return n, nil
		}
		var input endless
		var errs []error
		for _, err := range Many(ctx, input.all, 2, send) {
			errs = append(errs, err)
		}
		if len(errs) != input.taken || errs[0] != nil || !errors.Is(errs[len(errs)-1], context.DeadlineExceeded) {
			t.Errorf("%d requests were taken, and gave %v", input.taken, errs)
		}
	})
}

func TestManyAtTheLimitsOfConcurrency(t *testing.T) {
	echo := func(_ context.Context, n int) (int, error) { return n, nil }
	for concurrency, want := range map[int][]bool{-1: {false}, 0: {false}, 1: {true, true}, math.MaxInt: {true, true}} {
		var succeeded []bool
		for _, err := range Many(t.Context(), slices.Values([]int{1, 2}), concurrency, echo) {
			succeeded = append(succeeded, err == nil)
		}
		if !slices.Equal(succeeded, want) {
			t.Errorf("concurrency %d: %v, want %v", concurrency, succeeded, want)
		}
	}
}
