isb_add_layer(ops
              SOURCES attention.c attention_plan.c cache_append.c context.c heads.c mamba2.c
                      matmul.c mixer.c module.c recurrent.c rows.c
              USES isb_backend)
