#define _GNU_SOURCE
#include "link.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

#define STRIDE_BYTES (64 << 10) /* Counters move this often, so both ends copy at once. */

int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline void count(_Atomic int64_t *counter, int64_t more) {
    atomic_fetch_add_explicit(counter, more, memory_order_relaxed);
}

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }

static inline int is_fatal(void) { return errno != EAGAIN && errno != EINTR; }

/* One end announces its doze and then looks; the other moves a counter and then looks for a
 * dozer. Both are sequentially consistent, so one of them always sees the other. */
static void advance(Link *link, _Atomic uint64_t *counter, size_t nbytes) {
    atomic_fetch_add(counter, nbytes);
    _Atomic uint32_t *dozes = &link->in->writer_dozes;
    if (atomic_load(dozes) && atomic_exchange(dozes, 0))
        send(link->fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static inline size_t filled(Pipe *pipe) {
    return least(atomic_load(&pipe->written) - atomic_load(&pipe->read), PIPE_BYTES);
}

static size_t pipe_write(Link *link, const char *source, size_t nbytes) {
    Pipe *pipe = link->out;
    size_t done = 0, room;
    while (done < nbytes && (room = PIPE_BYTES - filled(pipe))) {
        size_t at = atomic_load(&pipe->written) % PIPE_BYTES;
        size_t step = least(least(nbytes - done, room), least(STRIDE_BYTES, PIPE_BYTES - at));
        memcpy(pipe->data + at, source + done, step);
        advance(link, &pipe->written, step);
        done += step;
    }
    return done;
}

static size_t pipe_read(Link *link, char *target, size_t nbytes) {
    Pipe *pipe = link->in;
    size_t done = 0, ready;
    while (done < nbytes && (ready = filled(pipe))) {
        size_t at = atomic_load(&pipe->read) % PIPE_BYTES;
        size_t step = least(least(nbytes - done, ready), least(STRIDE_BYTES, PIPE_BYTES - at));
        memcpy(target + done, pipe->data + at, step);
        advance(link, &pipe->read, step);
        done += step;
    }
    if (!done && link->refuses) link->ended = 1;
    return done;
}

size_t link_write(Link *link, const struct iovec *parts, int length) {
    size_t done = 0;
    if (link->refuses) return 0;
    if (link->out) {
        for (int i = 0; i < length; i++) {
            size_t taken = pipe_write(link, parts[i].iov_base, parts[i].iov_len);
            done += taken;
            if (taken < parts[i].iov_len) break;
        }
    } else {
        struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = (size_t)length};
        ssize_t sent = sendmsg(link->fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (sent < 0) link->refuses = is_fatal();
        done = sent > 0 ? (size_t)sent : 0;
    }
    link->moved += done;
    if (done && link->counters) count(&link->counters->sent, (int64_t)done);
    return done;
}

size_t link_read(Link *link, char *target, size_t nbytes) {
    size_t done;
    if (link->ended || !nbytes) return 0;
    int64_t since_ns = link->last_read_ns ? link->last_read_ns : now_ns();
    if (link->in) {
        done = pipe_read(link, target, nbytes);
    } else {
        ssize_t got = recv(link->fd, target, nbytes, MSG_DONTWAIT);
        if (got == 0 || (got < 0 && is_fatal())) link->ended = link->refuses = 1;
        done = got > 0 ? (size_t)got : 0;
    }
    link->moved += done;
    if (done && link->counters) {
        int64_t now = now_ns();
        count(&link->counters->received, (int64_t)done);
        count(&link->counters->pieces, done == nbytes);
        count(&link->counters->arriving_ns, now - since_ns);
        link->last_read_ns = done < nbytes ? now : 0;
    }
    return done;
}

int link_doze(Link *link, int reading, int writing) {
    if (!link->in)
        return (reading && !link->ended ? POLLIN : 0) | (writing && !link->refuses ? POLLOUT : 0);
    char rings[64];
    ssize_t got = link->refuses ? 0 : recv(link->fd, rings, sizeof rings, MSG_DONTWAIT);
    if (got == 0 || (got < 0 && is_fatal())) link->refuses = 1;
    atomic_store(&link->out->writer_dozes, 1);
    if (reading && filled(link->in)) return -1;
    if (link->refuses) return 0;
    return writing && filled(link->out) < PIPE_BYTES ? -1 : POLLIN;
}
