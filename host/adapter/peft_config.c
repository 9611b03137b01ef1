#include "host/adapter/peft_config.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <float.h>
#include <math.h>
#include <pcre2.h>
#include <string.h>

#include "host/base/memory.h"
#include "host/base/name_map.h"
#include "host/io/file.h"
#include "host/io/json_fields.h"

enum { MAX_EXPRESSIONS = 1000, MAX_BACKTRACKS = 100000 };

typedef struct {
    pcre2_code *code;
    int index;
} Expression;

// `r` with `rank_pattern`, or `lora_alpha` with `alpha_pattern`. The first key that matches the end of a
// name, from a dot on, gives its value. A pattern may list every expert, so plain names go in a hash map.
typedef struct {
    double usual;
    ARRAY(double) values;
    NameMap names;
    ARRAY(Expression) expressions;
} Setting;

struct PeftConfig {
    char *path;
    cJSON *json;
    Setting rank, alpha;
    pcre2_match_data *match;
    pcre2_match_context *limits;
};

static bool read_value(double *value, const cJSON *item, bool is_rank, const char *name, Error *error) {
    *value = cJSON_GetNumberValue(item);
    if (is_rank)
        return (*value >= 1 && *value <= MAX_RANK && *value == floor(*value)) ||
               FAIL(error, "%s must be an integer from 1 to %d", name, MAX_RANK);
    return (*value >= 0 && *value <= FLT_MAX) || FAIL(error, "%s must be a number, at least 0", name);
}

static bool add_key(Setting *setting, const char *key, Error *error) {
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.";
    int index = (int)setting->values.count, cause;
    if (*key && !key[strspn(key, plain)]) {
        if (name_map_get(&setting->names, key, strlen(key)) < 0)
            name_map_put(&setting->names, key, strlen(key), index);
        return true;
    }
    if (setting->expressions.count == MAX_EXPRESSIONS)
        return FAIL(error, "it has over %d regular expressions", MAX_EXPRESSIONS);
    char *whole = string_format("(.*\\.)?(%s)$", key);
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)whole, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED, &cause, &(size_t){0}, NULL);
    free(whole);
    if (code) ARRAY_PUSH(setting->expressions, (Expression){code, index});
    return code || FAIL(error, "'%s' isn't a regular expression", key);
}

static bool read_setting(Setting *setting, const cJSON *json, bool is_rank, Error *error) {
    const char *name = is_rank ? "r" : "lora_alpha",
               *pattern_name = is_rank ? "rank_pattern" : "alpha_pattern";
    if (!read_value(&setting->usual, field(json, name), is_rank, name, error)) return false;
    const cJSON *pattern = field(json, pattern_name), *item;
    if (pattern && !cJSON_IsNull(pattern) && !cJSON_IsObject(pattern))
        return FAIL(error, "%s must be an object", pattern_name);
    cJSON_ArrayForEach(item, pattern) {
        double value;
        if (!read_value(&value, item, is_rank, item->string, error) || !add_key(setting, item->string, error))
            return FAIL_IN(error, "%s", pattern_name);
        ARRAY_PUSH(setting->values, value);
    }
    return true;
}

static void free_setting(Setting *setting) {
    for (size_t i = 0; i < setting->expressions.count; i++)
        pcre2_code_free(setting->expressions.items[i].code);
    free(setting->expressions.items);
    free(setting->values.items);
    name_map_free(&setting->names);
}

void peft_config_close(PeftConfig *config) {
    if (!config) return;
    free_setting(&config->rank);
    free_setting(&config->alpha);
    pcre2_match_data_free(config->match);
    pcre2_match_context_free(config->limits);
    cJSON_Delete(config->json);
    free(config->path);
    free(config);
}

PeftConfig *peft_config_open(const char *path, Error *error) {
    cJSON *json = file_read_json(path, error);
    if (!json) return NULL;
    PeftConfig *config = NEW(PeftConfig, 1);
    *config = (PeftConfig){string_copy(path), json, .match = pcre2_match_data_create(1, NULL),
                           .limits = pcre2_match_context_create(NULL)};
    pcre2_set_match_limit(config->limits, MAX_BACKTRACKS);
    if (read_setting(&config->rank, json, true, error) && read_setting(&config->alpha, json, false, error))
        return config;
    error_prefix(error, "%s", path);
    peft_config_close(config);
    return NULL;
}

static bool look_up(double *value, const PeftConfig *config, const Setting *setting, const char *name,
                    Error *error) {
    int first = (int)setting->values.count;
    for (const char *end = name; *end; end++) {
        int index = end == name || end[-1] == '.' ? name_map_get(&setting->names, end, strlen(end)) : -1;
        if (index >= 0) first = MIN(first, index);
    }
    for (size_t i = 0; i < setting->expressions.count && setting->expressions.items[i].index < first; i++) {
        int status = pcre2_match(setting->expressions.items[i].code, (PCRE2_SPTR)name, strlen(name), 0, 0,
                                 config->match, config->limits);
        if (status >= 0) first = setting->expressions.items[i].index;
        if (status < 0 && status != PCRE2_ERROR_NOMATCH)
            return FAIL(error, "%s: a pattern takes too long on %s", config->path, name);
    }
    *value = first < (int)setting->values.count ? setting->values.items[first] : setting->usual;
    return true;
}

bool peft_config_shape(LoraShape *shape, const PeftConfig *config, const char *name, Error *error) {
    double rank, alpha;
    if (!look_up(&rank, config, &config->rank, name, error) ||
        !look_up(&alpha, config, &config->alpha, name, error))
        return false;
    bool is_stabilized = cJSON_IsTrue(field(config->json, "use_rslora"));
    *shape = (LoraShape){(int)rank, alpha, (float)(alpha / (is_stabilized ? sqrt(rank) : rank))};
    return true;
}

bool peft_config_swaps_fused(const PeftConfig *config) {
    const char *version = cJSON_GetStringValue(field(config->json, "peft_version"));
    return version && strncmp(version, "0.", 2) == 0 && strtol(version + 2, NULL, 10) < 19;
}
