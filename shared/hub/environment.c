#include "shared/hub/transfer.h"

#include "shared/files/files.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define VARIABLE_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

enum { ANSWER_SECONDS = 10, STALL_SECONDS = 60 };

static bool is_switched_on(const char *name)
{
    const char *value = vl_environment(name, "");
    return strcmp(value, "1") == 0 || strcasecmp(value, "true") == 0 || strcasecmp(value, "yes") == 0 ||
           strcasecmp(value, "on") == 0;
}

static long seconds_in(const char *name, long fallback)
{
    long seconds = strtol(vl_environment(name, ""), NULL, 10);
    return seconds > 0 ? seconds : fallback;
}

/* Replaces a leading ~, and each $NAME or ${NAME} that is set. A container's or a job's file leaves them. */
static char *expand(const char *path)
{
    vl_buffer out = {0};
    bool at_home = path[0] == '~' && (!path[1] || path[1] == '/');
    vl_buffer_append_text(&out, at_home ? vl_environment("HOME", "~") : "");
    for (const char *at = path + at_home; *at;) {
        size_t braces = vl_starts_with(at, "${");
        size_t size = *at == '$' ? strspn(at + 1 + braces, VARIABLE_CHARACTERS) : 0;
        char *name = vl_duplicate(at + 1 + braces, size);
        const char *value = size && (!braces || at[2 + size] == '}') ? getenv(name) : NULL;
        vl_buffer_append(&out, value ? value : at, value ? strlen(value) : 1);
        at += value ? 1 + size + 2 * braces : 1;
        free(name);
    }
    return out.data;
}

/* `given`, or else `name` in the hub's home folder. */
static char *choose_path(const char *given, const char *name)
{
    char *usual_home = vl_user_cache_folder("huggingface");
    char *usual = vl_path_join(vl_environment("HF_HOME", usual_home), name);
    char *path = expand(given ? given : usual);
    free(usual);
    free(usual_home);
    return path;
}

static char *first_word(const char *text)
{
    text += strspn(text, " \t\r\n");
    return *text ? vl_duplicate(text, strcspn(text, " \t\r\n")) : NULL;
}

static char *read_token(void)
{
    if (is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
        return NULL;
    char *token = first_word(vl_environment("HF_TOKEN", vl_environment("HUGGING_FACE_HUB_TOKEN", "")));
    char *path = choose_path(vl_environment("HF_TOKEN_PATH", NULL), "token");
    vl_buffer text = {0};
    if (!token && vl_file_read(path, VL_MIB, &text, &(vl_error){0}) == VL_OK)
        token = first_word(text.data);
    vl_buffer_free(&text);
    free(path);
    return token;
}

vl_hub_environment vl_hub_environment_read(const char *cache_dir, bool for_dataset)
{
    if (!cache_dir)
        cache_dir = vl_environment("HF_HUB_CACHE", vl_environment("HUGGINGFACE_HUB_CACHE", NULL));
    vl_hub_environment hub = {
        .endpoint = vl_copy_text(vl_environment("HF_ENDPOINT", "https://huggingface.co")),
        .cache = choose_path(cache_dir, "hub"),
        .token = read_token(),
        .without_links = is_switched_on("HF_HUB_DISABLE_SYMLINKS"),
        .answer_seconds = seconds_in("HF_HUB_ETAG_TIMEOUT", ANSWER_SECONDS),
        .stall_seconds = seconds_in("HF_HUB_DOWNLOAD_TIMEOUT", STALL_SECONDS),
    };
    while (vl_ends_with(hub.endpoint, "/"))
        hub.endpoint[strlen(hub.endpoint) - 1] = '\0';
    const char *offline = vl_environment("HF_HUB_OFFLINE", NULL) ? "HF_HUB_OFFLINE" : "TRANSFORMERS_OFFLINE";
    if (for_dataset && vl_environment("HF_DATASETS_OFFLINE", NULL))
        offline = is_switched_on(offline) ? offline : "HF_DATASETS_OFFLINE";
    hub.offline = is_switched_on(offline) ? offline : NULL;
    return hub;
}

void vl_hub_environment_free(vl_hub_environment *hub)
{
    free(hub->endpoint);
    free(hub->cache);
    free(hub->token);
}
