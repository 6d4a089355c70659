/* The commands. One that fails with an empty message has already said why. */
#ifndef ISB_APP_CLI_COMMANDS_H
#define ISB_APP_CLI_COMMANDS_H

#include "app/cli/options.h"
#include "app/jobs/batch.h"

bool run_verify(const options *flags, isb_error *err);
bool run_bench(const options *flags, isb_error *err);
bool run_chat(const options *flags, isb_error *err);
bool run_server(const options *flags, isb_error *err);

#endif
