import type { NewOrder } from './db';

export const PRODUCTS = [
  { id: 'tea', name: 'Jasmine tea', note: '100 g, loose leaf', points: 450, colour: '#3f8f5b' },
  { id: 'mug', name: 'Stoneware mug', note: '350 ml, hand glazed', points: 800, colour: '#b5623a' },
  { id: 'pot', name: 'Cast-iron teapot', note: '900 ml, with strainer', points: 2400, colour: '#4a5a86' },
];

type Checked = { order: NewOrder; errors?: never } | { order?: never; errors: Record<string, string> };

/** A field's text. NFKC makes full-width digits, as an East Asian keyboard types them, into plain ones. */
const textOf = (value: unknown) =>
  typeof value === 'string' || typeof value === 'number' ? String(value).normalize('NFKC').trim() : '';

/** Checks an order as a form or the API sends it. */
export function readOrder(body: unknown): Checked {
  const input = (body ?? {}) as Record<string, unknown>;
  const product = PRODUCTS.find(({ id }) => id === textOf(input.product).toLowerCase());
  const quantity = /^\d+$/.test(textOf(input.quantity)) ? Number(textOf(input.quantity)) : 0;
  const address = typeof input.address === 'string' ? input.address.trim() : '';

  const errors: Record<string, string> = {};
  if (!product) errors.product = `Choose one of: ${PRODUCTS.map(({ id }) => id).join(', ')}.`;
  if (quantity < 1 || quantity > 9) errors.quantity = 'Enter a quantity from 1 to 9.';
  if (!address || address.length > 500) errors.address = 'Enter an address of up to 500 characters.';
  if (!product || Object.keys(errors).length > 0) return { errors };
  return { order: { product: product.name, quantity, address, points: product.points * quantity } };
}
