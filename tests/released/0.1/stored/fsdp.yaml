plugins: {training: {distributed: {fsdp: {}}}}
