#include "hub/environment.h"

#include "base/memory.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static const char *either_variable(const char *name, const char *old_name)
{
    return variable(name) ? variable(name) : variable(old_name);
}

static bool is_true(const char *name)
{
    static const char *const truths[] = {"1", "on", "yes", "true"};
    const char *value = variable(name);
    for (size_t i = 0; value && i < ISB_COUNT(truths); i++)
        if (strcasecmp(value, truths[i]) == 0)
            return true;
    return false;
}

const char *isb_hub_offline_variable(void)
{
    const char *name = variable("HF_HUB_OFFLINE") ? "HF_HUB_OFFLINE" : "TRANSFORMERS_OFFLINE";
    return is_true(name) ? name : NULL;
}

const char *isb_hub_endpoint(void)
{
    const char *endpoint = variable("HF_ENDPOINT");
    return endpoint ? endpoint : "https://huggingface.co";
}

static isb_status append(isb_path *path, const char *text, size_t n_bytes, isb_error *err)
{
    isb_path start = *path;
    return isb_path_format(path, err, "%s%.*s", start.text, (int)n_bytes, text);
}

/* The value of the $NAME or ${NAME} that `text` begins with, and its length; or NULL. */
static const char *read_reference(const char *text, size_t *length)
{
    static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
    if (text[0] != '$')
        return NULL;
    bool braced = text[1] == '{';
    const char *start = text + 1 + braced;
    size_t n_letters = strspn(start, letters);
    isb_path name;
    if ((braced && start[n_letters] != '}') ||
        isb_path_format(&name, NULL, "%.*s", (int)n_letters, start) != ISB_OK)
        return NULL;
    *length = n_letters + (braced ? 3 : 1);
    return getenv(name.text);
}

/* Expands a leading ~, and variables that are set. */
static isb_status expand(isb_path *path, const char *text, isb_error *err)
{
    path->text[0] = '\0';
    if (text[0] == '~' && (!text[1] || text[1] == '/')) {
        if (!variable("HOME"))
            return isb_fail(err, ISB_INVALID, "there is no folder for downloads: set HF_HOME");
        ISB_TRY(isb_path_format(path, err, "%s", variable("HOME")));
        text++;
    }
    for (size_t length = 0; *text; text += length) {
        const char *value = read_reference(text, &length);
        if (!value)
            length = 1 + strcspn(text + 1, "$");
        ISB_TRY(append(path, value ? value : text, value ? strlen(value) : length, err));
    }
    return ISB_OK;
}

/* `chosen` if it is not NULL, or else `name` in huggingface_hub's own folder. */
static isb_status find_path(isb_path *path, const char *chosen, const char *name, isb_error *err)
{
    if (chosen)
        return expand(path, chosen, err);
    const char *home = variable("HF_HOME");
    const char *caches = variable("XDG_CACHE_HOME");
    isb_path start;
    ISB_TRY(expand(&start, home ? home : caches ? caches : "~/.cache", err));
    return isb_path_format(path, err, "%s%s/%s", start.text, home ? "" : "/huggingface", name);
}

isb_status isb_hub_find_cache(isb_path *root, isb_error *err)
{
    return find_path(root, either_variable("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), "hub", err);
}

isb_status isb_hub_find_token(isb_path *token, isb_error *err)
{
    token->text[0] = '\0';
    if (is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
        return ISB_OK;
    const char *text = either_variable("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    char *stored = NULL;
    size_t n_bytes = 0;
    isb_path path;
    if (!text && find_path(&path, variable("HF_TOKEN_PATH"), "token", NULL) == ISB_OK &&
        isb_file_read_text(path.text, sizeof path.text, &stored, &n_bytes, NULL) == ISB_OK)
        text = stored;
    text = text ? text + strspn(text, " \t\r\n") : "";
    isb_status status = isb_path_format(token, NULL, "%.*s", (int)strcspn(text, " \t\r\n"), text);
    free(stored);
    return status == ISB_OK ? ISB_OK : isb_fail(err, ISB_INVALID, "HF_TOKEN is too long");
}
