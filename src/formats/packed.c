/* Sorting a checkpoint's tensors into packed matrices, their companions, and the rest. */
#include "formats/packed.h"

#include "base/names.h"
#include "formats/packing.h"
#include "formats/spelling.h"

#include <stdio.h>
#include <stdlib.h>

static bool holds_codes(const isb_tensor *tensor, isb_packer packer)
{
    const char *ending = isb_name_ending(tensor->name);
    if (packer != ISB_PACKED_BY_ROW)
        return strcmp(ending, "qweight") == 0;
    return strcmp(ending, "weight_packed") == 0 ||
           (strcmp(ending, "weight") == 0 && tensor->encoding == ISB_NO_ENCODING);
}

/* A tensor that is left over, but belongs to quantisation, would change the result. */
static isb_status sort_out(const isb_tensor *tensor, bool *is_dropped, isb_error *err)
{
    static const char *const of_activations[] = {"input_scale",      "input_global_scale",
                                                 "input_zero_point", "input_scale_ub",
                                                 "output_scale",     "output_zero_point",
                                                 "q_scale",          "k_scale",
                                                 "v_scale",          "kv_scale",
                                                 "q_zero_point",     "k_zero_point",
                                                 "v_zero_point",     "k_bias",
                                                 "v_bias",           NULL};
    static const char *const of_weights[] = {"scales", "qzeros", "qweight", "pre_quant_scale",
                                             NULL};
    const char *ending = isb_name_ending(tensor->name);
    *is_dropped |= isb_is_among(ending, of_activations);
    if (*is_dropped || tensor->packing || isb_is_beside_text(tensor->name) ||
        (!isb_is_among(ending, of_weights) && strncmp(ending, "weight_", strlen("weight_")) != 0))
        return ISB_OK;
    return isb_fail(err, ISB_UNSUPPORTED, "%s: tensor %s is not supported with its quant_method",
                    tensor->file->path, tensor->name);
}

static isb_status attach_all(isb_checkpoint *checkpoint, const isb_packed_format *format,
                             bool *is_dropped, isb_error *err)
{
    for (size_t i = 0; i < checkpoint->n_tensors; i++) {
        isb_tensor *tensor = &checkpoint->tensors[i];
        if (holds_codes(tensor, format->packer) && !isb_is_beside_text(tensor->name))
            ISB_TRY(isb_packing_attach(checkpoint, format, tensor, is_dropped, err));
    }
    for (size_t i = 0; i < checkpoint->n_tensors; i++)
        ISB_TRY(sort_out(&checkpoint->tensors[i], &is_dropped[i], err));
    return ISB_OK;
}

isb_status isb_checkpoint_unpack(isb_checkpoint *checkpoint, const isb_packed_format *format,
                                 isb_error *err)
{
    bool *is_dropped = calloc(checkpoint->n_tensors, sizeof *is_dropped);
    if (!is_dropped)
        return isb_fail_memory(err);
    isb_status status = attach_all(checkpoint, format, is_dropped, err);
    if (status == ISB_OK)
        isb_checkpoint_drop(checkpoint, is_dropped);
    free(is_dropped);
    ISB_TRY(status);
    for (size_t i = 0; i < checkpoint->n_tensors; i++) {
        isb_tensor *tensor = &checkpoint->tensors[i];
        if (!tensor->packing)
            continue;
        /* No name of codes is shorter. */
        memcpy((char *)isb_name_ending(tensor->name), "weight", sizeof "weight");
        (void)snprintf(tensor->type_name, sizeof tensor->type_name, "%s",
                       isb_describe_encoding(tensor->encoding).name);
    }
    return isb_checkpoint_sort(checkpoint, err);
}
