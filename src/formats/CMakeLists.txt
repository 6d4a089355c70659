isb_add_layer(formats
              SOURCES checkpoint.c fp8.c hub.c hub_cache.c hub_environment.c hub_http.c json.c pickle.c pytorch.c
                      safetensors.c zip.c
              USES isb_json PkgConfig::curl PkgConfig::crypto PkgConfig::zip)
