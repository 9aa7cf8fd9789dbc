/* Runs a schedule over shared memory and links. actorcomm/schedules/program.py defines it. */
#ifndef ACTORCOMM_LANE_H
#define ACTORCOMM_LANE_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#include "traffic.h"

#define MAX_MEMBERS 1024 /* that share a segment, or that one member has links to */

enum {
    COPY, COPY_STREAMING, REDUCE, REDUCE_STREAMING, INPUT, SWAP, SIGNAL, WAIT, MATCH, PAUSE, COMMIT,
    SEND, RECEIVE, START, HOLD
};

/* The regions that lie in the segment. The caller's own follow them, the header first. */
enum { SLOTS, FRONT_CELLS, BACK_CELLS, SEGMENT_REGIONS, HEADER = SEGMENT_REGIONS };

typedef struct {
    int64_t code, target, target_at, source, source_at, nbytes;
} Instruction;

typedef enum { DONE, STALLED, PAUSED, INVALID, NO_MEMORY } Status;

/* One member's flag. Two cache lines, because processors fetch them in pairs. */
typedef struct {
    _Atomic uint64_t progress; /* exchange number << 24 | step; only its owner writes it */
    _Atomic uint32_t bell;     /* the futex that this member's waiters sleep on */
    _Atomic uint32_t sleepers;
    _Atomic int32_t core; /* where the owner ran when it last signalled */
    char padding[108];
} Flag;

typedef struct {
    char *start;
    size_t nbytes;
    int writable;
} Region;

/* One member's place in a segment. It is private to the process, and only `flags` is shared. */
typedef struct {
    Flag *flags;
    Region slots[2]; /* used in turn, by the number of the exchange */
    Region cells[2]; /* front and back; SWAP exchanges them */
    size_t index, size;
    uint64_t finished; /* exchanges that have run to their end */
    size_t position;   /* the next instruction; 0 between programs */
    int64_t awake_ns;  /* how long a wait yields before it sleeps */
    int64_t next_move_ns;
    int64_t started_ns;
    int64_t met_ns; /* when the newest exchange had all its headers; 0 until then */
    char in_progress, held; /* of the running exchange */
    Traffic traffic;
    _Atomic int halted;
} Lane;

/* Goes on from `position`. Gives up on a wait that has lasted `patience_ns`.
 * The first SEGMENT_REGIONS of `regions` are left for it to fill. */
Status lane_run(Lane *lane, const Instruction *program, size_t length, Region *regions,
                size_t region_count, int64_t patience_ns);

/* Ends all waits and stops commits. Any thread may call it. */
void lane_halt(Lane *lane);

#endif
