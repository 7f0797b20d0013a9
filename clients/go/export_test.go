package pagewarden

import (
	"context"

	pb "pagewarden.invalid/pagewarden/pagewardenv1"
)

// LookupInterval lets a test shorten the wait for a new replica.
var LookupInterval = &lookupInterval

// ListOneByOne makes a few requests fill several pages.
func (c *Client) ListOneByOne(ctx context.Context) ([]*pb.ListRequestsResponse, error) {
	ctx, end := c.begin(ctx)
	defer end()
	return fromEvery(ctx, c.replicas, allPages(&pb.ListRequestsRequest{PageSize: new(int32(1))}))
}
