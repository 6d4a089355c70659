/* Turns a table's row, or an object that holds a prompt among other things, into a request. */
#ifndef ISB_APP_JOBS_ROWS_H
#define ISB_APP_JOBS_ROWS_H

#include "requests/settings.h"

/* The value of a key as a flag or a cell spells it. NULL if the text is not of the key's kind. */
json_t *setting_json(const request_key *key, const char *text);

/* Each column is a key, and an empty cell leaves it out. */
json_t *request_of_cells(json_t *cells, isb_error *err);

/* Only the member `prompt_key` is read: a text, or in JSON a list of messages. */
json_t *request_of_member(json_t *row, const char *prompt_key, isb_error *err);

/* The member with exactly this name, or else the only one that has it in another letter case. */
json_t *find_member(json_t *row, const char *name);

#endif
