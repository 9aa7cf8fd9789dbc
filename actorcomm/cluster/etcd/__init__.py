"""etcd as a job's meeting point and arbiter. Its client is loaded only by a node that uses it."""
