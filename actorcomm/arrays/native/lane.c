#define _GNU_SOURCE
#include "lane.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "kernels.h"

/* Ranks often outnumber cores: spin briefly, then offer the core to others, then sleep. */
#define SPINS 64
#define MOVE_INTERVAL_NS 2000000
#define STEP_BITS 24

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static inline uint64_t progress_at(const Lane *lane, int64_t step) {
    return (lane->finished << STEP_BITS) + (uint64_t)step;
}

/* By difference, so that the count may wrap. */
static inline int has_reached(Flag *flag, uint64_t progress) {
    return (int64_t)(atomic_load(&flag->progress) - progress) >= 0;
}

static void ring(Flag *flag) {
    if (atomic_load(&flag->sleepers)) {
        atomic_fetch_add(&flag->bell, 1);
        syscall(SYS_futex, &flag->bell, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    }
}

/* A sleeper announces itself and then looks; a waker writes and then looks for sleepers. Both
 * are sequentially consistent, so one of them always sees the other. */
static void sleep_on(Lane *lane, Flag *flag, uint64_t progress, int64_t limit_ns) {
    struct timespec limit = {limit_ns / 1000000000, limit_ns % 1000000000};
    atomic_fetch_add(&flag->sleepers, 1);
    uint32_t bell = atomic_load(&flag->bell);
    if (!has_reached(flag, progress) && !atomic_load(&lane->halted))
        syscall(SYS_futex, &flag->bell, FUTEX_WAIT, bell, &limit, NULL, 0);
    atomic_fetch_sub(&flag->sleepers, 1);
}

/* Two members that yield to each other on one core take twice as long, and Linux can leave them
 * there for seconds beside an idle core. So move to a core without a member, but stay unpinned. */
static void leave_shared_core(Lane *lane, int64_t now) {
    int core = sched_getcpu(), shared = 0;
    for (size_t member = 0; member < lane->size; member++)
        shared |= member != lane->index && atomic_load(&lane->flags[member].core) == core;
    if (!shared || now < lane->next_move_ns) return;
    lane->next_move_ns = now + MOVE_INTERVAL_NS;
    cpu_set_t allowed, unused;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
    unused = allowed;
    for (size_t member = 0; member < lane->size; member++)
        CPU_CLR(atomic_load(&lane->flags[member].core), &unused);
    if (!CPU_COUNT(&unused)) return;
    /* Say so first, or the peer that stays would take the core for shared, and follow. */
    _Atomic int32_t *own = &lane->flags[lane->index].core;
    atomic_store(own, CPU_SETSIZE);
    if (!sched_setaffinity(0, sizeof unused, &unused))
        sched_setaffinity(0, sizeof allowed, &allowed);
    atomic_store(own, sched_getcpu());
}

static int wait_for_all(Lane *lane, uint64_t progress, int64_t patience_ns) {
    int64_t began = 0, now = 0;
    int spins = 0;
    for (size_t member = 0; member < lane->size; member++) {
        Flag *flag = &lane->flags[member];
        while (member != lane->index && !has_reached(flag, progress)) {
            if (spins++ < SPINS) {
                relax();
                continue;
            }
            now = now_ns();
            if (!began) began = now;
            if (atomic_load(&lane->halted) || now - began >= patience_ns) return 0;
            if (now - began < lane->awake_ns)
                sched_yield();
            else
                sleep_on(lane, flag, progress, patience_ns - (now - began));
        }
    }
    if (began) leave_shared_core(lane, now);
    return 1;
}

void lane_halt(Lane *lane) {
    atomic_store(&lane->halted, 1);
    for (size_t member = 0; member < lane->size; member++) ring(&lane->flags[member]);
    if (lane->traffic.links) eventfd_write(lane->traffic.wake_fd, 1);
}

typedef struct {
    const Region *regions;
    size_t count;
} Memory;

/* NULL unless the whole range lies inside the region: a wrong schedule must not corrupt memory. */
static inline char *locate(Memory memory, int64_t region, int64_t at, int64_t nbytes, int write) {
    if ((uint64_t)region >= memory.count || at < 0 || nbytes <= 0) return NULL;
    const Region *found = &memory.regions[region];
    if ((uint64_t)at + (uint64_t)nbytes > found->nbytes || (write && !found->writable)) return NULL;
    return found->start + at;
}

static int copy(Memory memory, const Instruction *step, char *target) {
    char *source = locate(memory, step->source, step->source_at, step->nbytes, 0);
    if (!source) return 0;
    if (target == source) return 1;
    /* A header is mostly as it was. Left unwritten, its lines stay in the readers' caches. */
    if (step->source == HEADER && !memcmp(target, source, (size_t)step->nbytes)) return 1;
    if (step->code == COPY_STREAMING)
        copy_streaming(target, source, (size_t)step->nbytes);
    else
        memmove(target, source, (size_t)step->nbytes);
    return 1;
}

/* `source` is the kernel and `source_at` the number of INPUT instructions that follow. */
static int reduce(Memory memory, const Instruction *step, char *target, size_t following) {
    const char *inputs[MAX_MEMBERS];
    size_t count = (size_t)step->source_at;
    if ((uint64_t)step->source >= kernel_count) return 0;
    if (count < 2 || count > following || count > MAX_MEMBERS) return 0;
    for (size_t i = 0; i < count; i++) {
        inputs[i] = locate(memory, step[1 + i].source, step[1 + i].source_at, step->nbytes, 0);
        if (!inputs[i]) return 0;
    }
    int stream = step->code == REDUCE_STREAMING && (uintptr_t)target % 16 == 0;
    kernels[step->source].run(target, inputs, count, (size_t)step->nbytes, stream);
    return 1;
}

/* Headers lie `source_at` bytes apart in `source`. Their first `nbytes` are compared. */
static Status match(const Lane *lane, Memory memory, const Instruction *step) {
    int64_t span;
    if (__builtin_mul_overflow(step->source_at, (int64_t)lane->size - 1, &span) ||
        __builtin_add_overflow(span, step->nbytes, &span))
        return INVALID;
    const char *headers = locate(memory, step->source, 0, span, 0);
    if (!headers || step->source_at < 0 || step->nbytes <= 0) return INVALID;
    for (size_t member = 1; member < lane->size; member++)
        if (memcmp(headers, headers + member * (size_t)step->source_at, (size_t)step->nbytes))
            return PAUSED;
    return DONE;
}

static Link *link_to(const Lane *lane, int64_t member) {
    return lane->traffic.links && (uint64_t)member < lane->size ? lane->traffic.links[member] : NULL;
}

/* The instructions that write to `target`. A queued send may still have to read from there. */
static Status fill(Lane *lane, Memory memory, const Instruction *step, size_t following,
                   Limits limits) {
    Traffic *traffic = &lane->traffic;
    size_t nbytes = (size_t)step->nbytes;
    char *target = locate(memory, step->target, step->target_at, step->nbytes, 1);
    if (!target) return INVALID;
    if (traffic->queued && !traffic_release(traffic, target, nbytes, limits)) return STALLED;
    switch (step->code) {
    case RECEIVE: {
        Link *link = link_to(lane, step->source);
        if (!link) return INVALID;
        return traffic_receive(traffic, link, target, nbytes, limits) ? DONE : STALLED;
    }
    case HOLD: {
        int64_t elapsed_ns = now_ns() - lane->started_ns;
        if (nbytes != sizeof elapsed_ns) return INVALID;
        memcpy(target, &elapsed_ns, nbytes);
        lane->held = 1;
        return DONE;
    }
    case REDUCE:
    case REDUCE_STREAMING:
        return reduce(memory, step, target, following) ? DONE : INVALID;
    default:
        return copy(memory, step, target) ? DONE : INVALID;
    }
}

static Status queue_send(Lane *lane, Memory memory, const Instruction *step, size_t following) {
    Send send = {lane->position, link_to(lane, step->target), NULL, (size_t)step->nbytes, 0};
    send.start = locate(memory, step->source, step->source_at, step->nbytes, 0);
    if (!send.link || !send.start) return INVALID;
    if (!traffic_queue(&lane->traffic, send)) return NO_MEMORY;
    if (!following || step[1].code != SEND) traffic_push(&lane->traffic);
    return DONE;
}

/* Nothing held the regions while the program stood still. */
static int relocate_sends(Traffic *traffic, Memory memory, const Instruction *program,
                          size_t length) {
    for (Send *send = traffic->sends; send < traffic->sends + traffic->queued; send++) {
        if (send->step >= length) return 0;
        const Instruction *step = &program[send->step];
        send->start = locate(memory, step->source, step->source_at, (int64_t)send->nbytes, 0);
        if (!send->start) return 0;
    }
    return 1;
}

Status lane_run(Lane *lane, const Instruction *program, size_t length, Region *regions,
                size_t region_count, int64_t patience_ns) {
    Memory memory = {regions, region_count};
    Flag *own = &lane->flags[lane->index];
    regions[SLOTS] = lane->slots[lane->finished % 2];
    regions[FRONT_CELLS] = lane->cells[0];
    regions[BACK_CELLS] = lane->cells[1];
    Limits limits = {&lane->halted, patience_ns};
    if (!relocate_sends(&lane->traffic, memory, program, length)) return INVALID;
    if (!lane->in_progress) lane->met_ns = 0;
    lane->in_progress = 1;
    for (; lane->position < length; lane->position++) {
        const Instruction *step = &program[lane->position];
        size_t following = length - lane->position - 1;
        Status status = DONE;
        switch (step->code) {
        case COPY:
        case COPY_STREAMING:
        case REDUCE:
        case REDUCE_STREAMING:
        case RECEIVE:
        case HOLD:
            status = fill(lane, memory, step, following, limits);
            break;
        case SEND:
            status = queue_send(lane, memory, step, following);
            break;
        case START:
            lane->started_ns = now_ns();
            break;
        case INPUT:
            break;
        case SWAP:
            lane->cells[0] = regions[BACK_CELLS];
            lane->cells[1] = regions[FRONT_CELLS];
            regions[FRONT_CELLS] = lane->cells[0];
            regions[BACK_CELLS] = lane->cells[1];
            break;
        case SIGNAL:
            atomic_store_explicit(&own->core, sched_getcpu(), memory_order_relaxed);
            atomic_store(&own->progress, progress_at(lane, step->target));
            ring(own);
            break;
        case WAIT:
            if (!wait_for_all(lane, progress_at(lane, step->target), patience_ns)) return STALLED;
            break;
        case MATCH:
        case PAUSE:
            if (!traffic_flush(&lane->traffic, limits)) return STALLED;
            if (!lane->met_ns) lane->met_ns = now_ns();
            status = step->code == MATCH ? match(lane, memory, step) : PAUSED;
            break;
        case COMMIT:
            if (!traffic_flush(&lane->traffic, limits)) return STALLED;
            lane->held = 1;
            if (atomic_load(&lane->halted)) return STALLED;
            break;
        default:
            return INVALID;
        }
        if (status != DONE) return status;
    }
    lane->position = lane->in_progress = lane->held = 0;
    lane->finished++;
    return DONE;
}
