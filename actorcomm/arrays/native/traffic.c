#define _GNU_SOURCE
#include "traffic.h"

#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <time.h>

#include "lane.h"

#define MAX_PARTS 32 /* queued sends that go out in one system call */
#define BULK_BYTES (128 << 10)
#define BULK_AWAKE_NS 100000

int traffic_queue(Traffic *traffic, Send send) {
    if (traffic->queued == traffic->capacity) {
        size_t capacity = 2 * traffic->capacity + 16;
        Send *sends = realloc(traffic->sends, capacity * sizeof(Send));
        if (!sends) return 0;
        traffic->sends = sends;
        traffic->capacity = capacity;
    }
    traffic->sends[traffic->queued++] = send;
    return 1;
}

/* Writes `first`, and the later sends of its link. */
static int push_link(Send *first, const Send *end) {
    struct iovec parts[MAX_PARTS] = {0};
    Send *sends[MAX_PARTS];
    int count = 0;
    for (Send *send = first; send < end && count < MAX_PARTS; send++) {
        if (send->link != first->link) continue;
        parts[count] = (struct iovec){(void *)(send->start + send->done), send->nbytes - send->done};
        sends[count++] = send;
    }
    size_t taken = link_write(first->link, parts, count), left = taken;
    for (int i = 0; i < count && left; i++) {
        size_t share = left < parts[i].iov_len ? left : parts[i].iov_len;
        sends[i]->done += share;
        left -= share;
    }
    return taken > 0;
}

int traffic_push(Traffic *traffic) {
    Send *end = traffic->sends + traffic->queued, *kept = traffic->sends;
    uint64_t pass = ++traffic->pass;
    int moved = 0;
    for (Send *send = traffic->sends; send < end; send++) {
        if (send->link->visit != pass) {
            send->link->visit = pass;
            moved |= push_link(send, end);
        }
        if (send->done < send->nbytes) *kept++ = *send;
    }
    traffic->queued = (size_t)(kept - traffic->sends);
    return moved;
}

/* Until a link with something queued, or `reading`, may have moved on. */
static void sleep_on_links(Traffic *traffic, Link *reading, int64_t limit_ns) {
    struct pollfd watched[MAX_MEMBERS + 1];
    watched[0] = (struct pollfd){traffic->wake_fd, POLLIN, 0};
    nfds_t count = 1;
    uint64_t pass = ++traffic->pass;
    for (size_t i = 0; i <= traffic->queued; i++) {
        int writing = i < traffic->queued;
        Link *link = writing ? traffic->sends[i].link : reading;
        if (!link || link->visit == pass) continue;
        link->visit = pass;
        int events = link_doze(link, link == reading, writing);
        if (events < 0) return;
        /* A link whose other end has gone is left to the node, which halts the view. */
        if (events && count <= MAX_MEMBERS)
            watched[count++] = (struct pollfd){link->fd, (short)events, 0};
    }
    struct timespec limit = {limit_ns / 1000000000, limit_ns % 1000000000};
    ppoll(watched, count, &limit, NULL);
}

/* One turn of a wait in which nothing has moved since `*since`. False if it is time to give up. */
static int idle(Traffic *traffic, Link *reading, size_t awaited, int64_t *since, Limits limits) {
    int64_t now = now_ns();
    if (!*since) *since = now;
    if (now - *since >= limits.patience_ns) return 0;
    /* Bulk data trickles in over a slow link, and staying awake for it would take a whole core. */
    if (now - *since < (awaited < BULK_BYTES ? traffic->awake_ns : BULK_AWAKE_NS))
        sched_yield();
    else
        sleep_on_links(traffic, reading, limits.patience_ns - (now - *since));
    return 1;
}

int traffic_receive(Traffic *traffic, Link *link, char *target, size_t nbytes, Limits limits) {
    for (int64_t since = 0; !atomic_load(limits.halted);) {
        size_t got = link_read(link, target + traffic->received, nbytes - traffic->received);
        traffic->received += got;
        int moved = traffic_push(traffic) || got;
        if (traffic->received == nbytes) {
            traffic->received = 0;
            return 1;
        }
        if (moved)
            since = 0;
        else if (!idle(traffic, link, nbytes, &since, limits))
            break;
    }
    return 0;
}

static int is_needed(const Traffic *traffic, uintptr_t start, size_t nbytes) {
    for (const Send *send = traffic->sends; send < traffic->sends + traffic->queued; send++) {
        uintptr_t first = (uintptr_t)send->start + send->done;
        if (first < start + nbytes && start < (uintptr_t)send->start + send->nbytes) return 1;
    }
    return 0;
}

/* Waits until no queued send reads from this range, which may then be written. */
int traffic_release(Traffic *traffic, const char *start, size_t nbytes, Limits limits) {
    for (int64_t since = 0; is_needed(traffic, (uintptr_t)start, nbytes);) {
        if (atomic_load(limits.halted)) return 0;
        if (traffic_push(traffic))
            since = 0;
        else if (!idle(traffic, NULL, SIZE_MAX, &since, limits))
            return 0;
    }
    return 1;
}
