"""Builds candidates, checks them and times them. Only `worker` imports torch, in processes of its own."""
