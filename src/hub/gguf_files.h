/* Which of a repository's GGUF files a name such as Q4_K_M means. */
#ifndef ISB_HUB_GGUF_FILES_H
#define ISB_HUB_GGUF_FILES_H

#include "base/file.h"
#include "json/json.h"

/* The files in a folder and in its own folders, as the hub lists them: objects with a "path". The
 * caller releases the list. NULL if memory runs out. */
json_t *isb_list_files(const char *folder);

/* `wanted` is a type, or a file's name. Gives the whole file or the first part, and fails unless
 * just one model fits. */
isb_status isb_choose_gguf(const json_t *listing, const char *wanted, isb_path *out,
                           isb_error *err);

/* The names of the listing's GGUF models, for a message. It is empty if there are none. */
typedef struct isb_gguf_names {
    char text[400];
} isb_gguf_names;
isb_gguf_names isb_name_ggufs(const json_t *listing);

#endif
