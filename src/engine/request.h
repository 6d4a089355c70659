/* Checking a request before anything is made of it. */
#ifndef ISB_ENGINE_REQUEST_H
#define ISB_ENGINE_REQUEST_H

#include "base/error.h"

isb_status isb_request_check(const isb_request *request, const isb_model *model,
                             int64_t cache_tokens, isb_error *err);

#endif
