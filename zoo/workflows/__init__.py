"""The implementation of each command, one per module. `zoo.api` has their public signatures."""
