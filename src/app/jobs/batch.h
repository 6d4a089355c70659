/* generate, score and tokenize: requests stream in, and answers out in the same order. */
#ifndef ISB_APP_JOBS_BATCH_H
#define ISB_APP_JOBS_BATCH_H

#include "app/jobs/options.h"

/* If it fails with an empty message, it has already said why. */
bool run_requests(const job_options *flags, isb_error *err);

#endif
