"""Check that every number of cards answers rightly, and measure what each gains."""
