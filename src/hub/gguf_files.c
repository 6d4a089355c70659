#include "hub/gguf_files.h"

#include "base/memory.h"
#include "formats/gguf/gguf.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <strings.h>
#include <unistd.h>

enum {
    MAX_DEPTH = 3
};

/* How well a file fits what is wanted. */
typedef enum fit {
    NO_FIT,
    INSIDE, /* model-Q4_K_M-imat.gguf */
    AT_END, /* model-Q4_K_M.gguf */
    BY_NAME,
    BY_PATH,
} fit;

static bool list_folder(const char *root, const char *inner, int depth, json_t *listing)
{
    isb_path path;
    if (depth == MAX_DEPTH || isb_path_format(&path, NULL, "%s/%s", root, inner) != ISB_OK)
        return true;
    DIR *folder = opendir(path.text);
    if (!folder)
        return errno != ENOMEM;
    bool ok = true;
    // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream
    for (const struct dirent *entry; ok && (entry = readdir(folder));) {
        if (entry->d_name[0] == '.' ||
            isb_path_format(&path, NULL, "%s%s/", inner, entry->d_name) != ISB_OK)
            continue;
        json_t *item = json_object();
        ok = json_array_append_new(listing, item) == 0 &&
             json_object_set_new(item, "path",
                                 json_stringn_nocheck(path.text, strlen(path.text) - 1)) == 0 &&
             list_folder(root, path.text, depth + 1, listing);
    }
    closedir(folder);
    return ok;
}

json_t *isb_list_files(const char *folder)
{
    json_t *listing = json_array();
    if (listing && list_folder(folder, "", 0, listing))
        return listing;
    json_decref(listing);
    return NULL;
}

static const char *base_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

/* NULL unless the entry is a whole GGUF file or a first part. */
static const char *path_of(const json_t *entry)
{
    const char *path = json_string_value(json_object_get(entry, "path"));
    bool is_first = path && isb_has_gguf_suffix(path) && isb_gguf_read_name(path).number == 1;
    return is_first && isb_path_stays_inside(path) ? path : NULL;
}

/* Vision parts, drafters and the quantiser's statistics lie beside models, under the same types. */
static bool is_model(const char *path)
{
    const char *name = base_name(path);
    return !strcasestr(name, "mmproj") && strncasecmp(name, "mtp-", 4) != 0 &&
           !strcasestr(name, "imatrix" ISB_GGUF_SUFFIX);
}

static fit measure_fit(const char *path, const char *wanted)
{
    const char *name = base_name(path);
    if (strcmp(path, wanted) == 0)
        return BY_PATH;
    if (strcmp(name, wanted) == 0)
        return BY_NAME;
    fit best = NO_FIT;
    const char *end = name + isb_gguf_read_name(name).stem_bytes;
    for (const char *at = name; is_model(path) && (at = strcasestr(at, wanted)); at++) {
        const char *after = at + strlen(wanted);
        bool begins = at == name || strchr("-._", at[-1]);
        if (begins && after == end)
            best = AT_END;
        else if (begins && after < end && strchr("-.", *after))
            best = INSIDE;
    }
    return best;
}

static void add_name(isb_gguf_names *names, const char *path)
{
    static const char more[] = ", ...";
    size_t used = strlen(names->text);
    if (used + strlen(path) + 2 + sizeof more <= sizeof names->text)
        (void)snprintf(names->text + used, sizeof names->text - used, "%s%s", used ? ", " : "",
                       path);
    else if (!strstr(names->text, more))
        memcpy(names->text + used, more, sizeof more);
}

isb_gguf_names isb_name_ggufs(const json_t *listing)
{
    isb_gguf_names names = {""};
    for (size_t i = 0; i < json_array_size(listing); i++) {
        const char *path = path_of(json_array_get(listing, i));
        if (path && is_model(path))
            add_name(&names, path);
    }
    return names;
}

/* Some repositories hold a model both whole and in parts. */
static bool is_split_copy(const json_t *listing, const char *path)
{
    isb_gguf_part part = isb_gguf_read_name(path);
    for (size_t i = 0; part.count > 0 && i < json_array_size(listing); i++) {
        const char *other = path_of(json_array_get(listing, i));
        if (other && strncmp(other, path, (size_t)part.stem_bytes) == 0 &&
            strcmp(other + part.stem_bytes, ISB_GGUF_SUFFIX) == 0)
            return true;
    }
    return false;
}

isb_status isb_choose_gguf(const json_t *listing, const char *wanted, isb_path *out, isb_error *err)
{
    fit best = NO_FIT;
    const char *chosen = NULL;
    size_t n_best = 0;
    isb_gguf_names names = {""};
    for (size_t i = 0; i < json_array_size(listing); i++) {
        const char *path = path_of(json_array_get(listing, i));
        fit own = path ? measure_fit(path, wanted) : NO_FIT;
        if (own == NO_FIT || own < best || (own < BY_NAME && is_split_copy(listing, path)))
            continue;
        if (own > best) {
            names.text[0] = '\0';
            n_best = 0;
        }
        best = own;
        chosen = path;
        n_best++;
        add_name(&names, path);
    }
    if (n_best > 1)
        return isb_fail(err, ISB_INVALID, "several files fit %s, so name one after the colon: %s",
                        wanted, names.text);
    if (chosen)
        return isb_path_format(out, err, "%s", chosen);
    names = isb_name_ggufs(listing);
    return isb_fail(err, ISB_NOT_FOUND, "it has no GGUF file for %s%s%s", wanted,
                    names.text[0] ? ", only " : "", names.text);
}
