// Writes new keys or values to a cache of plain elements. A thread makes one word of the cache.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) local: u32) {
    let share = share_of(group, local);
    let word = output_word(output_row(share.index), share.part, K_TYPE.bytes, K_DIM);
    if !share.exists || !word.exists {
        return;
    }
    if Q_TYPE.id == K_TYPE.id && params.scale == ONE {
        store_word(word, new_elements(share.token, share.index.z, word.columns));
    } else {
        store_word(word, narrow(K_TYPE, new_values(share.token, share.index.z, word.columns)));
    }
}
