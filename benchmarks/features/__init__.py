"""What each feature gains or costs."""
