// The frequencies of rotary positions, and the ways in which models stretch them.
#include <math.h>
#include <string.h>

#include "host/model/config.h"

// Llama 3 slows the long wavelengths by `factor`, keeps the short ones, and blends between them.
static float llama3_frequency(float frequency, Spec rope) {
    float factor = spec_positive(rope, "factor", REQUIRED),
          low = spec_positive(rope, "low_freq_factor", REQUIRED);
    float high = spec_positive(rope, "high_freq_factor", REQUIRED);
    float rotations =
        spec_positive(rope, "original_max_position_embeddings", REQUIRED) * frequency / (float)(2 * M_PI);
    float kept = rotations <= low ? 0 : rotations >= high ? 1 : (rotations - low) / (high - low);
    return (1 - kept) * frequency / factor + kept * frequency;
}

// YaRN blends by the pair's index instead, between the pairs that make beta_fast and beta_slow rotations.
static float yarn_frequency(float frequency, int pair, int cols, float theta, Spec rope) {
    float length = spec_positive(rope, "original_max_position_embeddings", REQUIRED),
          pairs_per_log = (float)cols / (2 * logf(theta));
    float low = pairs_per_log * logf(length / (float)(2 * M_PI) / spec_positive(rope, "beta_fast", 32));
    float high = pairs_per_log * logf(length / (float)(2 * M_PI) / spec_positive(rope, "beta_slow", 1));
    if (spec_flag(rope, "truncate", true)) {
        low = floorf(low);
        high = ceilf(high);
    }
    low = fmaxf(low, 0);
    high = fminf(high, (float)cols - 1);
    float slowed = fminf(fmaxf(((float)pair - low) / (high == low ? 0.001f : high - low), 0), 1);
    return slowed * frequency / spec_positive(rope, "factor", REQUIRED) + (1 - slowed) * frequency;
}

// YaRN also sharpens attention: in the rotary columns alone, or in MLA's whole score by mscale_all_dim.
static void read_yarn_gains(ModelConfig *c, Spec rope) {
    float growth = 0.1f * logf(fmaxf(spec_positive(rope, "factor", REQUIRED), 1));
    float own = spec_number(rope, "mscale"), all = spec_number(rope, "mscale_all_dim");
    c->rope_magnitude = spec_positive(
        rope, "attention_factor", own > 0 && all > 0 ? (1 + own * growth) / (1 + all * growth) : 1 + growth);
    if (all > 0) c->rope_score_gain = (1 + all * growth) * (1 + all * growth);
}

void config_read_rope(ModelConfig *c, Spec rope) {
    float theta = spec_positive(rope, "rope_theta", 10000);
    const char *type = spec_text(rope, "rope_type", "default");
    c->rope_cols = spec_integer(rope, "dim", REQUIRED, 2, 2 * MAX_ROPE_PAIRS);
    if (c->rope_cols % 2) REFUSE(rope, "the rotary width is %d; it must be even", c->rope_cols);
    c->rope_magnitude = c->rope_score_gain = 1;
    if (strcmp(type, "yarn") == 0) read_yarn_gains(c, rope);
    for (int pair = 0; pair < c->rope_cols / 2; pair++) {
        float frequency = 1 / powf(theta, (float)(2 * pair) / (float)c->rope_cols);
        if (strcmp(type, "llama3") == 0)
            frequency = llama3_frequency(frequency, rope);
        else if (strcmp(type, "yarn") == 0)
            frequency = yarn_frequency(frequency, pair, c->rope_cols, theta, rope);
        else if (strcmp(type, "linear") == 0)
            frequency /= spec_positive(rope, "factor", REQUIRED);
        else if (strcmp(type, "default") != 0)
            REFUSE(rope, "rope_type '%s' isn't supported, only 'default', 'linear', 'llama3' and 'yarn'",
                   type);
        c->rope_frequencies[pair] = frequency;
    }
}
