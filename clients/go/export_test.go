package pagewarden

// LookupInterval lets a test shorten the wait for a new replica.
var LookupInterval = &lookupInterval
