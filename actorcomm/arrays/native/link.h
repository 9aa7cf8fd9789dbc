/* A stream of bytes in each direction between two members. No call here waits. */
#ifndef ACTORCOMM_LINK_H
#define ACTORCOMM_LINK_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

#define PIPE_BYTES (512 << 10)

/* One direction of a link within a host. Each counter has its own pair of cache lines. */
typedef struct {
    _Alignas(128) _Atomic uint64_t written;
    _Alignas(128) _Atomic uint64_t read;
    _Alignas(128) _Atomic uint32_t writer_dozes; /* and wants the bell rung for either pipe */
    _Alignas(128) char data[PIPE_BYTES];
} Pipe;

/* Several links to one peer may share these, each on a thread of its own. */
typedef struct {
    _Atomic int64_t sent, received;
    _Atomic int64_t pieces, arriving_ns; /* from the first byte of each piece to its last */
} Counters;

/* Without pipes, the bytes go through the socket. With them, the socket is only a doorbell. */
typedef struct {
    int fd;
    Pipe *out, *in;
    int ended;      /* The other end has gone, and all that it sent has been read. */
    int refuses;    /* It has gone, and takes nothing more. */
    uint64_t moved; /* bytes, in both directions */
    uint64_t visit; /* for the lane: the last pass over its sends that came by this link */
    Counters *counters;  /* NULL if nobody counts */
    int64_t last_read_ns; /* of a piece that has begun to arrive; otherwise 0 */
} Link;

int64_t now_ns(void);

/* Each returns how many bytes it took, which is 0 if it would have to wait. */
size_t link_write(Link *link, const struct iovec *parts, int length);
size_t link_read(Link *link, char *target, size_t nbytes);

/* Gets ready to sleep on the socket. Returns the events to poll for, or -1 to try again first. */
int link_doze(Link *link, int reading, int writing);

#endif
