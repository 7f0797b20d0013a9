package pagewarden

import (
	"context"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	pb "pagewarden.invalid/pagewarden/pagewardenv1"
)

// Cancel ends a request, whichever client sent it, and returns once its pages are settled. It asks
// every replica. Found is false if none had the request, those that are unavailable aside.
func (c *Client) Cancel(ctx context.Context, requestID string) (*pb.CancelResponse, error) {
	return c.CancelFor(ctx, "", requestID)
}

// CancelFor is [Client.Cancel] for a request of the given tenant, or with "" of the caller's own.
// Only an operator may name a tenant, and anyone else gets a [PermissionDeniedError].
func (c *Client) CancelFor(ctx context.Context, tenant, requestID string) (*pb.CancelResponse, error) {
	ctx, end := c.begin(ctx)
	defer end()
	rpc := inference(pb.InferenceServiceClient.Cancel, &pb.CancelRequest{RequestId: requestID, Tenant: tenant})
	return onEvery(ctx, c.replicas, rpc, (*pb.CancelResponse).GetFound)
}

// ListRequests returns one response for each replica, in order of replica id, with all of its live
// requests, oldest first. A replica that is unavailable is left out, and the call fails if all are.
//
// With the tenant "", it lists all that the caller may see: its own tenant's requests, or for an
// operator everyone's. Only an operator may name a tenant, and anyone else gets a [PermissionDeniedError].
func (c *Client) ListRequests(ctx context.Context, tenant string) ([]*pb.ListRequestsResponse, error) {
	ctx, end := c.begin(ctx)
	defer end()
	listings, err := fromEvery(ctx, c.replicas, allPages(&pb.ListRequestsRequest{Tenant: tenant}))
	if err != nil {
		return nil, err
	}
	slices.SortFunc(listings, func(a, b *pb.ListRequestsResponse) int { return strings.Compare(a.ReplicaId, b.ReplicaId) })
	// One server may have two addresses, as localhost has.
	return slices.CompactFunc(listings, func(a, b *pb.ListRequestsResponse) bool { return a.ReplicaId == b.ReplicaId }), nil
}

// allPages reads a listing over one connection, since a page token is good only where it was made.
func allPages(first *pb.ListRequestsRequest) call[*pb.ListRequestsResponse] {
	return func(ctx context.Context, conn grpc.ClientConnInterface, options ...grpc.CallOption) (*pb.ListRequestsResponse, error) {
		request, whole := proto.CloneOf(first), &pb.ListRequestsResponse{}
		for {
			page, err := pb.NewInferenceServiceClient(conn).ListRequests(ctx, request, options...)
			if err != nil {
				return nil, err
			}
			whole.ReplicaId, whole.Requests = page.ReplicaId, append(whole.Requests, page.Requests...)
			if request.PageToken = page.NextPageToken; request.PageToken == "" {
				return whole, nil
			}
		}
	}
}
