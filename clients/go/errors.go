package pagewarden

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const errorDomain = "pagewarden"

var errClosed = status.Error(codes.Canceled, "the client is closed")

// ServerError is an error that a server gave. [errors.As] finds it in each of the types that embed
// it, and it comes alone for a reason that is newer than this client. gRPC's own errors, such as a
// refused connection, are plain status errors.
type ServerError struct {
	Reason     string // such as "CACHE_BUSY"
	ReplicaID  string
	Metadata   map[string]string
	RetryAfter time.Duration // zero unless the server suggests a retry

	status *status.Status
}

func (e *ServerError) Error() string {
	return fmt.Sprintf("pagewarden: %s: %s", e.Reason, e.status.Message())
}

// GRPCStatus serves [status.Code] and [status.FromError].
func (e *ServerError) GRPCStatus() *status.Status { return e.status }

// As lets [errors.As] find e in a type that embeds it.
func (e *ServerError) As(target any) bool {
	general, ok := target.(**ServerError)
	if ok {
		*general = e
	}
	return ok
}

// InvalidRequestError means that the request breaks a rule.
type InvalidRequestError struct {
	*ServerError
	Violations map[string]string // what is wrong with each field, by paths such as "sampling.top_p"
}

// PromptTooLongError means that a prompt leaves no room for an answer in the context window.
type PromptTooLongError struct {
	*ServerError
	PromptTokens  int
	ContextWindow int
}

// ExceedsCacheCapacityError means that the request needs more pages than the whole pool has.
type ExceedsCacheCapacityError struct {
	*ServerError
	RequiredPages    int
	TotalPages       int
	Sequences        int
	MaxTokensThatFit int // 0 if the prompts alone are too big
}

// CacheBusyError means that the request fits the pool, but its pages are taken for now. Its Cause is
// "no_wait", "queue_full", "queue_timeout", "would_be_late", "tenant_share" or "tenant_queue_full".
type CacheBusyError struct {
	*ServerError
	Cause          string
	RequiredPages  int
	AvailablePages int
}

// InternalError is a fault in the server.
type InternalError struct {
	*ServerError
	IncidentID string // finds the traceback in the server's log
}

type (
	// NoChatTemplateError means that the model takes only a prompt or prompt ids.
	NoChatTemplateError struct{ *ServerError }
	// ToolsNotSupportedError means that the model has no tool format that the server knows.
	ToolsNotSupportedError struct{ *ServerError }
	// DuplicateRequestIDError means that a live request already has this id.
	DuplicateRequestIDError struct{ *ServerError }
	// SlowConsumerError means that the caller stopped reading the stream for too long.
	SlowConsumerError struct{ *ServerError }
	// StartingError means that the server is still loading its model.
	StartingError struct{ *ServerError }
	// DrainingError means that the server is shutting down.
	DrainingError struct{ *ServerError }
	// EngineUnavailableError means that the process that runs the model is gone.
	EngineUnavailableError struct{ *ServerError }
	// UnauthenticatedError means that the API key is missing or wrong.
	UnauthenticatedError struct{ *ServerError }
	// PermissionDeniedError means that only an operator may do this.
	PermissionDeniedError struct{ *ServerError }
	// RequestCancelledError means that [Client.Cancel] ended a call of [Client.Score].
	RequestCancelledError struct{ *ServerError }
)

// contextError is both a status and the context's error, which gRPC's own errors are not.
type contextError struct {
	status *status.Status
	cause  error
}

func (e contextError) Error() string              { return "pagewarden: " + e.cause.Error() }
func (e contextError) GRPCStatus() *status.Status { return e.status }
func (e contextError) Unwrap() error              { return e.cause }

// endOf returns the error of a call whose context has ended.
func endOf(ctx context.Context) error {
	return contextError{status.FromContextError(ctx.Err()), ctx.Err()}
}

// typed turns what gRPC returned for a call under ctx into this package's error. It keeps nil.
func typed(ctx context.Context, err error) error {
	s := status.Convert(err)
	switch {
	case s.Code() == codes.DeadlineExceeded: // the server's timer may fire before the context's
		return contextError{s, context.DeadlineExceeded}
	case s.Code() == codes.Canceled && ctx.Err() != nil:
		return contextError{s, ctx.Err()}
	}

	general := &ServerError{status: s}
	violations := map[string]string{}
	for _, detail := range s.Details() {
		switch detail := detail.(type) {
		case *errdetails.ErrorInfo:
			if detail.GetDomain() == errorDomain {
				general.Reason = detail.GetReason()
				general.Metadata = detail.GetMetadata()
				general.ReplicaID = general.Metadata["replica_id"]
			}
		case *errdetails.RetryInfo:
			general.RetryAfter = detail.GetRetryDelay().AsDuration()
		case *errdetails.BadRequest:
			for _, violation := range detail.GetFieldViolations() {
				violations[violation.GetField()] = violation.GetDescription()
			}
		}
	}
	if general.Reason == "" {
		return err
	}
	return byReason(general, violations)
}

func byReason(e *ServerError, violations map[string]string) error {
	count := func(key string) int {
		n, _ := strconv.Atoi(e.Metadata[key]) // a missing count must not hide the error itself
		return n
	}
	switch e.Reason {
	case "INVALID_REQUEST":
		return &InvalidRequestError{e, violations}
	case "PROMPT_TOO_LONG":
		return &PromptTooLongError{e, count("prompt_tokens"), count("context_window")}
	case "EXCEEDS_CACHE_CAPACITY":
		return &ExceedsCacheCapacityError{
			ServerError:      e,
			RequiredPages:    count("required_pages"),
			TotalPages:       count("total_pages"),
			Sequences:        count("sequences"),
			MaxTokensThatFit: count("max_tokens_that_fit"),
		}
	case "TOOLS_NOT_SUPPORTED":
		return &ToolsNotSupportedError{e}
	case "CACHE_BUSY":
		return &CacheBusyError{e, e.Metadata["cause"], count("required_pages"), count("available_pages")}
	case "INTERNAL":
		return &InternalError{e, e.Metadata["incident_id"]}
	case "NO_CHAT_TEMPLATE":
		return &NoChatTemplateError{e}
	case "DUPLICATE_REQUEST_ID":
		return &DuplicateRequestIDError{e}
	case "SLOW_CONSUMER":
		return &SlowConsumerError{e}
	case "STARTING":
		return &StartingError{e}
	case "DRAINING":
		return &DrainingError{e}
	case "ENGINE_UNAVAILABLE":
		return &EngineUnavailableError{e}
	case "UNAUTHENTICATED":
		return &UnauthenticatedError{e}
	case "PERMISSION_DENIED":
		return &PermissionDeniedError{e}
	case "REQUEST_CANCELLED":
		return &RequestCancelledError{e}
	}
	return e
}

func fromServer(err error) bool {
	_, ok := errors.AsType[*ServerError](err)
	return ok
}

func busy(err error) bool {
	_, ok := errors.AsType[*CacheBusyError](err)
	return ok
}

// temporary reports whether another replica could accept what this one did not.
func temporary(err error) bool { return busy(err) || gone(err) }

// gone reports whether a replica is not serving. One that stops cancels the calls it has not begun.
func gone(err error) bool {
	_, byCaller := errors.AsType[contextError](err)
	return status.Code(err) == codes.Unavailable || status.Code(err) == codes.Canceled && !byCaller
}
