import { URLExt } from '@jupyterlab/coreutils';
import { ServerConnection } from '@jupyterlab/services';

export interface IDaskCluster {
  id: string;
  address: string;
  kernels: string[];
  /** When each kernel last started or connected to a TensorFlow cluster there. */
  used: Record<string, number>;
  owned: boolean;
  tls: Record<string, string>;
}

export interface INode {
  name: string;
  job: string;
  label: string;
  host: string;
  port: number;
  memory: number;
  restarts: number;
  error: string;
  run: string;
  queue_depth: number;
  rows_per_second: number;
  lookups_per_second: number;
  rate_history: number[];
  depth_history: number[];
}

export interface IJob {
  id: string;
  name: string;
  kind: string;
  state: string;
  progress: number;
  epochs: number;
  text: string;
  search: string;
  kernel: string;
}

export interface IStatus {
  state: string;
  error: string;
  nodes: INode[];
  job: IJob | null;
  jobs?: IJob[];
  feeds?: { name: string; state: string }[];
  uncollected?: string[];
  unsaved?: string[];
  prepared?: Record<string, { kernel: string }>;
  stores?: { host: string; memory: number; disk: number }[];
  verdict?: { kind: string; text: string };
  rows_per_second?: number;
  dashboard?: string | null;
}

export interface IEarlierRun {
  id: string;
  name: string;
  state: string;
  started: number;
  figures: Record<string, number | null>;
}

export async function earlierRuns(): Promise<IEarlierRun[]> {
  return (await call<{ runs: IEarlierRun[] }>('/runs', 'GET')).runs;
}

/** Call a route under `/dtf/clusters`. */
export function request<T>(path: string, method = 'GET', body?: object): Promise<T> {
  return call(`/clusters${path}`, method, body);
}

/** A refusal is thrown with the server's own message. */
async function call<T>(path: string, method: string, body?: object): Promise<T> {
  const settings = ServerConnection.makeSettings();
  const url = URLExt.join(settings.baseUrl, 'dtf') + path;
  // On a cut network a poll would wait for minutes, and the sidebar would look current.
  const signal = method === 'GET' ? AbortSignal.timeout(10000) : undefined;
  const init = { method, signal, body: body && JSON.stringify(body) };
  const response = await ServerConnection.makeRequest(url, init, settings).catch(
    () => {
      throw new Error('The Jupyter server does not answer.');
    }
  );
  if (!response.ok) {
    throw await ServerConnection.ResponseError.create(response);
  }
  return (await response.json()) as T;
}
