/* mPLUG-Owl's visual abstractor: learned queries attend to themselves and to a picture's rows. In each layer
 *
 *     q = norm1(x)
 *     middle = q + out(attention(query(q), key_value([q; normk(picture)])))
 *     y = middle + w2(ffn_ln(swiglu(w1_w3(norm2(middle)))))
 *
 * A projection to the decoder's width and a learned end row follow. It is small, and keeps all its
 * activations. */
#pragma once

#include "train/model/run/batch.h"
#include "train/model/run/inventory.h"

typedef struct vl_abstractor vl_abstractor;

vl_abstractor *vl_abstractor_declare(vl_inventory *inventory,
                                     const vl_model_config *config); /* the inventory owns it */
void vl_abstractor_reserve(vl_abstractor *abstractor, vl_staging *stage, int64_t pictures);
void vl_abstractor_arrange(vl_abstractor *abstractor, int32_t picture, uint64_t key); /* each, from 0 on */

/* `pictures` holds the tower's rows, and must be kept. Its gradient is optional, and is overwritten. */
void vl_abstractor_forward(vl_runner *run, vl_abstractor *abstractor, vl_tensor features, vl_tensor pictures);
void vl_abstractor_backward(vl_runner *run, vl_abstractor *abstractor, vl_tensor d_pictures,
                            vl_tensor d_features);
