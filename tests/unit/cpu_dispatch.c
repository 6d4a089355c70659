/* Run on an emulated CPU: the argument is the instruction set that it must get by default. */
#include "backend/cpu/dispatch.h"

#include <stdio.h>

int main(int argc, char **argv)
{
    const char *name = NULL;
    const isb_kernels *kernels = NULL;
    isb_error err;
    if (argc != 2 || isb_kernels_choose(&name, ISB_BF16, &kernels, &err) != ISB_OK)
        return 2;
    puts(name);
    return strcmp(name, argv[1]) != 0;
}
