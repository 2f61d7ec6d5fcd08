import { connect, type ConsumeMessage } from 'amqplib';
import { once } from 'koa-subtoken';
import type { Db, Order } from './db';
import type { Store } from './shop';

const QUEUE = 'points';
const RETRY_MS = 1000;

interface Award {
  id: string;
  buyer: string;
  points: number;
}

/** Gives back a tenth of each order's points, through RabbitMQ. Resolves to the function that queues an award. */
export async function startWorker(url: string, store: Store, db: Db, leaseMs = 5000) {
  const channel = await (await connect(url)).createChannel();
  await channel.assertQueue(QUEUE, { durable: true });
  await channel.prefetch(20);

  async function consume(message: ConsumeMessage): Promise<void> {
    const award = readAward(message);
    if (!award) {
      console.error('Dropped a message that is not { id, buyer, points }.');
      return channel.reject(message, false);
    }
    try {
      // A crash between the write and the settle runs this again under the same id, and the table's key absorbs it.
      await once({ store, key: award.id, leaseMs }, (submission) =>
        db.award(submission.id, award.buyer, award.points),
      );
      channel.ack(message);
    } catch (error) {
      console.error(`An award will be tried again: ${String(error)}`);
      setTimeout(() => channel.nack(message), RETRY_MS);
    }
  }

  await channel.consume(QUEUE, (message) => void (message && consume(message)));

  return (buyer: string, order: Order): void => {
    const award: Award = { id: `order-${order.id}`, buyer, points: Math.floor(order.points / 10) };
    channel.sendToQueue(QUEUE, Buffer.from(JSON.stringify(award)), { persistent: true });
  };
}

function readAward({ content }: ConsumeMessage): Award | undefined {
  try {
    const award = JSON.parse(content.toString()) as Award;
    const named = [award.id, award.buyer].every((value) => typeof value === 'string' && value !== '');
    return named && Number.isInteger(award.points) ? award : undefined;
  } catch {
    return undefined;
  }
}
