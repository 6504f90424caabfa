def remainder(completion_ids, **more):
    return [sum(ids) % 7 for ids in completion_ids]
