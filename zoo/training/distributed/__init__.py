"""Cluster environments and the FSDP strategy."""
