isb_add_layer(ops
              SOURCES attention.c attention_plan.c context.c heads.c mamba2.c mixer.c recurrent.c
              USES isb_backend)
