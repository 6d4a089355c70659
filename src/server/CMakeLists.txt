add_library(isb_server STATIC access.c answer.c budget.c call.c connections.c gate.c head.c lanes.c
                              logprobs.c mailbox.c metrics.c openai.c parts.c refusal.c replies.c
                              routes.c workers.c)
target_link_libraries(isb_server PUBLIC isb_common PkgConfig::event PkgConfig::crypto
                                        Threads::Threads)
