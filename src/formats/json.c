#include "formats/json.h"

#include "base/file.h"

#include <stdlib.h>
#include <string.h>

enum {
    MAX_FILE_BYTES = 256 << 20,
};

isb_status isb_json_parse(const char *text, size_t n_bytes, const char *name, json_t **out,
                          isb_error *err)
{
    *out = NULL;
    if (n_bytes == 0)
        return isb_fail(err, ISB_DAMAGED, "%s: empty", name);
    if (n_bytes >= 2 && (memcmp(text, "\xFF\xFE", 2) == 0 || memcmp(text, "\xFE\xFF", 2) == 0 ||
                         !text[0] != !text[1]))
        return isb_fail(err, ISB_DAMAGED, "%s: looks like UTF-16: save it as UTF-8", name);

    /* Strictly at first, so that a 19-digit integer stays one where it can. */
    isb_string whole = {text, n_bytes};
    isb_error strict;
    isb_status status = isb_json_load(whole, (isb_json_rules){0}, out, &strict);
    if (status == ISB_DAMAGED)
        status = isb_json_load(whole, (isb_json_rules){.python_numbers = true}, out, err);
    else if (status != ISB_OK)
        isb_error_set(err, status, "%s", strict.message);
    if (status == ISB_OK && !json_is_object(*out) && !json_is_array(*out)) {
        json_decref(*out);
        *out = NULL;
        status = isb_fail(err, ISB_DAMAGED, "not a JSON object");
    }
    if (status != ISB_OK)
        isb_error_prefix(err, "%s", name);
    return status;
}

isb_status isb_json_read(const char *folder, const char *name, json_t **out, isb_error *err)
{
    *out = NULL;
    isb_path path;
    char *text = NULL;
    size_t n_bytes = 0;
    ISB_TRY(isb_path_format(&path, err, "%s/%s", folder, name));
    ISB_TRY(isb_file_read_text(path.text, MAX_FILE_BYTES, &text, &n_bytes, err));
    isb_status status = isb_json_parse(text, n_bytes, path.text, out, err);
    free(text);
    if (status != ISB_OK || json_is_object(*out))
        return status;
    json_decref(*out);
    *out = NULL;
    return isb_fail(err, ISB_DAMAGED, "%s: not a JSON object", path.text);
}

isb_status isb_json_read_optional(const char *folder, const char *name, json_t **out,
                                  isb_error *err)
{
    isb_status status = isb_json_read(folder, name, out, err);
    if (status != ISB_NOT_FOUND)
        return status;
    *out = json_object();
    return *out ? ISB_OK : isb_fail_memory(err);
}
