/* A lane's sends and receives. A send is only queued, and moves on during every later wait. */
#ifndef ACTORCOMM_TRAFFIC_H
#define ACTORCOMM_TRAFFIC_H

#include "link.h"

typedef struct {
    size_t step; /* its instruction */
    Link *link;
    const char *start;
    size_t nbytes, done;
} Send;

typedef struct {
    Link **links; /* by member; NULL until attached */
    int wake_fd;  /* readable once the lane is halted */
    Send *sends;
    size_t queued, capacity;
    size_t received; /* of the running instruction */
    uint64_t pass;
    int64_t awake_ns; /* how long a wait yields before it sleeps */
} Traffic;

/* When a wait gives up: at a halt, or once nothing has moved for this long. */
typedef struct {
    _Atomic int *halted;
    int64_t patience_ns;
} Limits;

/* False if there is no memory for it. */
int traffic_queue(Traffic *traffic, Send send);

/* Hands the links all that they take at once. True if anything moved. */
int traffic_push(Traffic *traffic);

/* These wait, and are false if they gave up. A receive then goes on where it stopped. */
int traffic_receive(Traffic *traffic, Link *link, char *target, size_t nbytes, Limits limits);
int traffic_release(Traffic *traffic, const char *start, size_t nbytes, Limits limits);

static inline int traffic_flush(Traffic *traffic, Limits limits) {
    return !traffic->queued || traffic_release(traffic, NULL, SIZE_MAX, limits);
}

#endif
