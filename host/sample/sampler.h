// The sampling engine. Requests join and leave between slices of steps, and those of one adapter share each
// step. Every rank makes each call, and schedules for all the replicas, so they agree with no messages.
//
// The KV cache outlasts the requests, until an adapter changes or something else needs the workspace. If that
// happens to requests in progress, their keys are computed again and they go on.
#pragma once

#include "host/sample/budget.h"
#include "host/sample/runner.h"
#include "host/sample/speculation.h"

typedef enum { GOES_ON, STOPPED, AT_LENGTH, NOT_FINITE } Ending;

typedef struct {
    int64_t request;
    int32_t sequence; // its place in the request
    Ending ending;
    int32_t token, likeliest;
    float logp, likeliest_logp;
    int32_t count; // of the completion's tokens, with this one
    int32_t next;  // the place among the draws of its sequence's next, or 0
    bool follows;  // another of its sequence
    bool has_likeliest;
    bool was_drafted; // so the same step drew the next token too
} Draw;

typedef struct {
    Sequence *sequence; // NULL once its request has gone
    int32_t slot;
} Awaited;

// A step that has been queued and not yet read.
typedef struct {
    QueuedStep queued;
    ARRAY(Awaited) awaited;
    Timing timing;
    Timing carried; // an earlier step's, whose lap travels with this one, or zeroes
} Unread;

typedef struct {
    Runner runner;
    Scheduler scheduler;
    Batch batch;
    Speculation speculation;
    Budget budget;
    uint64_t epoch;          // of the device, in which the cache was made
    Reservation reservation; // without one, the cache is fitted to the requests at hand

    ARRAY(Request *) requests; // by rising id
    int64_t last_id;
    int64_t prompt_tokens, rows; // that it has been given, and has run; for tests
    int64_t turns, turn; // adapters take turns: how many have ended, and a request whose adapter has this one
    int turn_steps;

    Unread unread[2]; // the older first; one may stay in flight between slices
    int unread_count;
    ARRAY(Timing) uncarried; // of the steps that were read, but whose times no step has yet all-gathered
    double read_at, left_at; // when the last step was read, and when the last slice ended
    float step_seconds;      // that the last step took
    Score mtp_drafts[MOST_MTP_DRAFTS]; // the first drafting row's in the last step that was read, for tests
    int mtp_draft_count;
    TimeSlice slice;
    bool has_failed; // on this rank, in this slice
    ARRAY(Draw) draws;
} Sampler;

// A GPU's steps are always pipelined. The CPU's gain nothing by it, but can be, to test that.
Sampler *sampler_create(Model *model, bool is_pipelined);
void sampler_free(Sampler *sampler);

bool sampler_reserve(Sampler *sampler, Reservation reservation, Error *error); // before any request

// Returns the request's id, or 0 if it exceeds the reservation. It is gone once all its sequences have ended.
int64_t sampler_submit(Sampler *sampler, Adapter *adapter, const PromptTokens *prompts, int prompt_count,
                       const SampleOptions *options, Error *error);

void sampler_abort(Sampler *sampler, int64_t id); // it may be gone already
void sampler_abort_all(Sampler *sampler);         // and forgets every history
void sampler_flush(Sampler *sampler);             // forgets the cache

// Runs steps for about that long, or until none is left, and leaves what they drew in `draws`. A
// failure aborts every request.
bool sampler_advance(Sampler *sampler, double seconds, Error *error);
