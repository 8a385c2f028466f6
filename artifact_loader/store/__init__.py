"""The packed format of stores, the cache, and fetching verified bytes through both."""
