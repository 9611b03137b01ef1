// The output head. It works on a chunk of targets at a time, and never holds more logits than that.
#pragma once

#include "host/base/memory.h"
#include "host/model/pass.h"

// Sets of allowed ids in host memory, laid out as Choices.allowed. Empty when zeroed.
typedef struct {
    int count;
    ARRAY(uint32_t) words;
} AllowedSets;

// The index of the set of these ids. It is added unless it equals the latest one.
int allowed_sets_add(AllowedSets *sets, int vocabulary, const int32_t *ids, int count);
bool allowed_sets_hold(const AllowedSets *sets, int vocabulary, int set, int32_t id);

// The predictions wanted from a pass, in device memory. A row may have several.
typedef struct {
    int count;
    const int32_t *rows;
    Choices choices;
    Score *scores;
    GradientProducts *products; // if set, are computed along with the scores
    const Stack *stack;         // whose final norm comes before the head; NULL for the trunk
} Targets;

// `rows` and `choices` are in host memory.
Targets targets_upload(Device *device, int count, const int32_t *rows, const Choice *choices,
                       const AllowedSets *allowed);

void head_score(const Pass *pass, const Targets *targets, Tensor hidden);
void head_sample(const Pass *pass, const Targets *targets, Tensor hidden);

// Also scores the targets. `d_rows`, [targets, hidden], gets the gradient of each one's row of `hidden`.
void head_backward(const Pass *pass, const Targets *targets, Tensor d_rows, Tensor hidden,
                   const ScoreGradient *gradients);
